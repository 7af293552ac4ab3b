#include "runtimes/functions.h"

#include "runtimes/line_tables.h"

#define GENERATION_BYTES (8 << 20)
#define BYTES_A_KEY 40
#define KNOWN_WORD_BITS 12
// A user's budget for the names in one segment.
#define RESERVE_BYTES (4 << 20)
#define BYTES_A_SAMPLE 64

struct key {
    uint64_t key, uid;
};

// The texts follow.
struct name {
    uint16_t name_size, kind;
    uint8_t name_width, file_width;
};

// The line table follows.
struct code {
    uint32_t name;
    int32_t first_line;
    uint16_t minor, lacks_lines;
};

struct known_word {
    uint64_t key, word;
    uint32_t uid;
    int32_t offset;
};

static void forget_words(struct functions *functions) {
    free(functions->known_words);
    functions->known_words = NULL;
}

static void generation_deinit(struct generation *generation) {
    intern_deinit(&generation->keys);
    buffer_deinit(&generation->codes_by_key);
    intern_deinit(&generation->codes);
    intern_deinit(&generation->names);
    buffer_deinit(&generation->told);
}

static bool has_failed(const struct generation *generation) {
    return generation->keys.failed || generation->codes_by_key.failed || generation->codes.failed ||
           generation->names.failed || generation->told.failed;
}

static bool is_full(const struct generation *generation) {
    size_t size = generation->codes.keys.size + generation->names.keys.size;
    return size + generation->keys.count * BYTES_A_KEY > GENERATION_BYTES;
}

static void begin_generation(struct functions *functions) {
    generation_deinit(&functions->older);
    functions->older = functions->younger;
    functions->younger = (struct generation){.first_function = functions->older.first_function +
                                                               functions->older.names.count};
    functions->wants_new_epoch = true;
}

// Numbers a header and the bytes that follow it, as one.
static uint32_t intern_joined(struct functions *functions, struct intern *table, const void *header,
                              size_t header_size, const uint8_t *bytes, size_t size) {
    struct buffer *joined = &functions->scratch;
    buffer_clear(joined);
    buffer_add(joined, header, header_size);
    buffer_add(joined, bytes, size);
    table->failed |= joined->failed;
    return table->failed ? 0 : intern(table, joined->bytes, joined->size);
}

static bool is_text(uint16_t size, uint8_t width) {
    return (width == 1 || width == 2 || width == 4) && size % width == 0;
}

bool functions_describe(struct functions *functions, const struct pm_description *code,
                        size_t size) {
    size_t header_size = offsetof(struct pm_description, bytes);
    if (size < header_size || code->kind >= PM_FUNCTION_KINDS ||
        !is_text(code->name_size, code->name_width) || !is_text(code->file_size, code->file_width))
        return false;
    size_t text_size = (size_t)code->name_size + code->file_size;
    if (size - header_size < text_size + code->lines_size)
        return false;
    struct generation *young = &functions->younger;
    if (is_full(young) || has_failed(young))
        begin_generation(functions);

    struct name name = {code->name_size, code->kind, code->name_width, code->file_width};
    struct code kept = {
        intern_joined(functions, &young->names, &name, sizeof name, code->bytes, text_size),
        code->first_line,
        code->minor,
        code->lacks_lines,
    };
    if (kept.name * sizeof(uint32_t) >= young->told.size)
        buffer_add_u32(&young->told, UINT32_MAX);
    uint32_t number = intern_joined(functions, &young->codes, &kept, sizeof kept,
                                    code->bytes + text_size, code->lines_size);
    struct key key = {code->key, code->uid};
    if (intern_fixed(&young->keys, &key, sizeof key) * sizeof number >= young->codes_by_key.size)
        buffer_add_u32(&young->codes_by_key, number);
    return true;
}

// Returns NULL for want of memory.
static int64_t *spent_by(struct functions *functions, uint32_t uid) {
    uint32_t number = intern_fixed(&functions->users, &uid, sizeof uid);
    if (number * sizeof(int64_t) >= functions->spent.size)
        buffer_add(&functions->spent, &(int64_t){0}, sizeof(int64_t));
    bool has_failed = functions->users.failed || functions->spent.failed;
    return has_failed ? NULL : (int64_t *)functions->spent.bytes + number;
}

void functions_note_sample(struct functions *functions, uint32_t uid) {
    int64_t *spent = spent_by(functions, uid);
    if (spent)
        *spent -= BYTES_A_SAMPLE;
}

// Sees to it that the segment has a name. Returns false if the user cannot afford that.
static bool tell(struct functions *functions, struct generation *generation, uint32_t number,
                 uint32_t uid) {
    uint32_t *told = (uint32_t *)generation->told.bytes + number;
    if (*told == functions->segment)
        return true;
    int64_t *spent = spent_by(functions, uid);
    if (!spent || *spent > RESERVE_BYTES ||
        !buffer_reserve(&functions->untold, sizeof(struct untold)))
        return false;
    size_t size;
    const uint8_t *bytes = intern_key(&generation->names, number, &size);
    struct name name;
    memcpy(&name, bytes, sizeof name);
    struct pm_entry entry = {
        .kind = PM_FUNCTION,
        .flags = name.kind,
        .values =
            {
                [PM_FUNCTION_NUMBER] = generation->first_function + number + 1,
                [PM_FUNCTION_NAME_SIZE] = name.name_size,
                [PM_FUNCTION_NAME_WIDTH] = name.name_width,
                [PM_FUNCTION_FILE_WIDTH] = name.file_width,
            },
    };
    struct untold untold = {entry, bytes + sizeof name, size - sizeof name};
    buffer_add(&functions->untold, &untold, sizeof untold);
    *spent += (int64_t)size;
    *told = functions->segment;
    return true;
}

static uint64_t word_in(struct functions *functions, struct generation *generation, uint32_t key,
                        uint32_t uid, int32_t offset) {
    size_t size;
    uint32_t number = ((const uint32_t *)generation->codes_by_key.bytes)[key];
    const uint8_t *bytes = intern_key(&generation->codes, number, &size);
    struct code code;
    memcpy(&code, bytes, sizeof code);
    if (!tell(functions, generation, code.name, uid))
        return 0;
    struct line_table table = {bytes + sizeof code, size - sizeof code, code.first_line,
                               (uint8_t)code.minor, code.lacks_lines};
    int64_t line = line_at(&table, offset);
    if (line < 0 || line >> PM_LINE_BITS)
        line = 0;
    return (generation->first_function + code.name + 1) << PM_LINE_BITS | (uint64_t)line;
}

static uint64_t look_up(struct functions *functions, uint32_t uid, uint64_t key, int32_t offset) {
    struct generation *generations[] = {&functions->younger, &functions->older};
    for (size_t i = 0; i < 2; i++) {
        uint32_t number;
        if (!has_failed(generations[i]) &&
            intern_find(&generations[i]->keys, &(struct key){key, uid}, sizeof(struct key),
                        &number))
            return word_in(functions, generations[i], number, uid, offset);
    }
    functions->wants_new_epoch = true;
    return 0;
}

uint64_t functions_word(struct functions *functions, uint32_t uid, uint64_t key, int32_t offset) {
    if (!functions->known_words &&
        !(functions->known_words = calloc(1 << KNOWN_WORD_BITS, sizeof(struct known_word))))
        return 0;
    uint64_t hash = fibonacci_hash(key + (uint32_t)offset);
    struct known_word *known = &functions->known_words[hash >> (64 - KNOWN_WORD_BITS)];
    if (!known->word || known->key != key || known->uid != uid || known->offset != offset)
        *known = (struct known_word){key, look_up(functions, uid, key, offset), uid, offset};
    return known->word;
}

void functions_begin_segment(struct functions *functions) {
    functions->segment++;
    intern_clear(&functions->users);
    buffer_clear(&functions->spent);
    forget_words(functions);
}

void functions_deinit(struct functions *functions) {
    generation_deinit(&functions->younger);
    generation_deinit(&functions->older);
    intern_deinit(&functions->users);
    buffer_deinit(&functions->spent);
    buffer_deinit(&functions->scratch);
    buffer_deinit(&functions->untold);
    forget_words(functions);
}
