#include "go/go_table.h"

#define MAGIC_1_18 0xfffffff0
#define MAGIC_1_20 0xfffffff1
#define NO_DATA UINT32_MAX
#define TREES_CHECKED 32

enum { QUANTUM = 6, WORD_SIZE = 7, FIELDS = 8 };  // offsets into the header
enum { PCDATA_INLINE_INDEX = 2, FUNCDATA_INLINE_TREE = 3 };
// The words of the runtime's moduledata. Where `gofunc` lies varies with the version.
enum { MODULE_NAMES = 1, MODULE_TEXT = 22, MODULE_FIRST_GOFUNC = 38, MODULE_WORDS = 48 };

uint64_t go_number(const struct go_table *table, uint64_t at, size_t size) {
    uint64_t number = 0;
    if (at < table->size && size <= table->size - at)
        memcpy(&number, table->bytes + at, size);
    return number;
}

static size_t word_size(const struct go_table *table) {
    return go_number(table, WORD_SIZE, 1) == 4 ? 4 : 8;
}

static bool is_1_18(const struct go_table *table) {
    return go_number(table, 0, 4) == MAGIC_1_18;
}

uint64_t go_field(const struct go_table *table, enum go_field field) {
    return go_number(table, FIELDS + field * word_size(table), word_size(table));
}

const char *go_text(const struct go_table *table, enum go_field subtable, uint64_t offset) {
    uint64_t at = go_field(table, subtable) + offset;
    if (at >= table->texts_end || (offset && at && table->bytes[at - 1]))
        return NULL;
    return (const char *)table->bytes + at;
}

struct go_function go_function_number(const struct go_table *table, uint64_t number) {
    uint64_t functions = go_field(table, GO_FUNCTIONS);
    uint64_t entry = functions + 8 * number;
    return (struct go_function){.record = functions + go_number(table, entry + 4, 4),
                                .start = table->text_start + go_number(table, entry, 4),
                                .end = table->text_start + go_number(table, entry + 8, 4)};
}

bool go_function_at(const struct go_table *table, uint64_t address, struct go_function *function) {
    uint64_t low = 0;
    uint64_t high = go_field(table, GO_FUNCTION_COUNT);
    while (high - low > 1) {
        uint64_t middle = low + (high - low) / 2;
        if (go_function_number(table, middle).start <= address)
            low = middle;
        else
            high = middle;
    }
    *function = go_function_number(table, low);
    return function->start <= address && address < function->end;
}

uint32_t go_attribute(const struct go_table *table, struct go_function function, unsigned field) {
    return (uint32_t)go_number(table, function.record + field, 4);
}

// A record ends with four bytes: an id, flags, padding, and the count of its funcdata.
static uint64_t record_end(const struct go_table *table, struct go_function function) {
    return function.record + (is_1_18(table) ? 40 : 44);
}

uint8_t go_flags(const struct go_table *table, struct go_function function) {
    return (uint8_t)go_number(table, record_end(table, function) - 3, 1);
}

// Runs a pc-value table as far as an address. Returns where the last step that it took ends.
static uint64_t run(const struct go_table *table, struct go_function function, uint32_t pc_table,
                    uint64_t address, uint32_t *value) {
    uint64_t at = go_field(table, GO_PC_TABLES) + pc_table;
    uint64_t end = function.start;
    if (!pc_table || at >= table->size)
        return end;
    struct span steps = {table->bytes + at, table->bytes + table->size};
    uint64_t zigzag, length;
    while (end <= address && take_varint(&steps, &zigzag) && (zigzag || end == function.start) &&
           take_varint(&steps, &length) && length && length <= function.end - end) {
        *value += (uint32_t)(-(zigzag & 1) ^ (zigzag >> 1));
        end += length * (go_number(table, QUANTUM, 1) == 4 ? 4 : 1);
    }
    return end;
}

int32_t go_value_at(const struct go_table *table, struct go_function function, uint32_t pc_table,
                    uint64_t address) {
    uint32_t value = UINT32_MAX;
    bool is_covered = run(table, function, pc_table, address, &value) > address;
    return is_covered && address >= function.start ? (int32_t)value : -1;
}

uint64_t go_code_end(const struct go_table *table, struct go_function function) {
    uint32_t value = 0;
    uint32_t frame_sizes = go_attribute(table, function, GO_PCSP);
    uint64_t end = run(table, function, frame_sizes, function.end - 1, &value);
    return frame_sizes && end < function.end ? end : function.end;  // C has no such table
}

// Where a function's tree of inlined calls lies, counting from `gofunc`, or NO_DATA.
static uint32_t tree_of(const struct go_table *table, struct go_function function) {
    uint64_t pcdata = record_end(table, function);
    uint64_t pcdata_count = go_attribute(table, function, GO_PCDATA_COUNT);
    if (pcdata_count <= PCDATA_INLINE_INDEX ||
        go_number(table, pcdata - 1, 1) <= FUNCDATA_INLINE_TREE)
        return NO_DATA;
    return (uint32_t)go_number(table, pcdata + 4 * (pcdata_count + FUNCDATA_INLINE_TREE), 4);
}

static struct go_call call_number(const struct pm_elf *file, const struct go_table *table,
                                  struct go_function function, uint32_t number) {
    uint64_t entry_size = is_1_18(table) ? 20 : 16;
    uint32_t name_and_pc[2];
    uint64_t size = sizeof name_and_pc;
    uint64_t entry = table->gofunc + tree_of(table, function) + number * entry_size;
    const uint8_t *bytes = bytes_from(file, entry + (is_1_18(table) ? 12 : 4), &size);
    if (!table->gofunc || size < sizeof name_and_pc)
        return (struct go_call){0};
    memcpy(name_and_pc, bytes, sizeof name_and_pc);
    uint64_t address = function.start + name_and_pc[1];
    bool is_sound = address < function.end && name_and_pc[0];
    return (struct go_call){is_sound ? go_text(table, GO_NAMES, name_and_pc[0]) : NULL, address};
}

bool go_call_at(const struct pm_elf *file, struct go_function function, uint64_t address,
                struct go_call *call) {
    const struct go_table *table = &file->go;
    if (tree_of(table, function) == NO_DATA)
        return false;
    uint64_t indices = go_number(table, record_end(table, function) + 4 * PCDATA_INLINE_INDEX, 4);
    int32_t number = go_value_at(table, function, (uint32_t)indices, address);
    if (number >= 0)
        *call = call_number(file, table, function, (uint32_t)number);
    return number >= 0;
}

static bool has_header(const struct go_table *table) {
    uint64_t magic = go_number(table, 0, 6);
    if (magic != MAGIC_1_18 && magic != MAGIC_1_20)
        return false;
    uint64_t count = go_field(table, GO_FUNCTION_COUNT);
    return go_number(table, WORD_SIZE, 1) == word_size(table) && count && count < table->size / 8 &&
           go_field(table, GO_NAMES) > FIELDS && go_field(table, GO_FUNCTIONS) < table->size;
}

// Returns the table, or one with no bytes.
static struct go_table table_in(const struct pm_elf *file) {
    GElf_Shdr section;
    const char *name;
    for (Elf_Scn *scn = NULL; (scn = next_section(file->elf, scn, &section, &name));) {
        // A C linker merges it into this section, in a position-independent file.
        bool may_hold = strstr(name, ".gopclntab") || !strcmp(name, ".data.rel.ro");
        Elf_Data *data = may_hold ? elf_rawdata(scn, NULL) : NULL;
        for (size_t at = 0; data && data->d_buf && at < data->d_size; at += 4) {
            struct go_table table = {.bytes = (const uint8_t *)data->d_buf + at,
                                     .size = data->d_size - at,
                                     .address = section.sh_addr + at};
            if (!has_header(&table))
                continue;
            const uint8_t *last_nul = memrchr(table.bytes, 0, table.size);
            table.texts_end = (uint64_t)(last_nul - table.bytes) + 1;
            return table;
        }
    }
    return (struct go_table){0};
}

static bool is_moduledata(const struct pm_elf *file, const struct go_table *table, uint64_t address,
                          uint64_t words[MODULE_WORDS]) {
    read_pointers(file, address, words, MODULE_WORDS);
    return words[0] == table->address &&
           words[MODULE_NAMES] == table->address + go_field(table, GO_NAMES);
}

// The runtime's moduledata is known by its first words, which point into the table.
static bool find_moduledata(const struct pm_elf *file, const struct go_table *table,
                            uint64_t words[MODULE_WORDS]) {
    struct buffer pointers = {0};
    find_pointers_to(file, table->address, &pointers);
    bool is_found = false;
    for (size_t i = 0; !is_found && i < pointers.size / sizeof(uint64_t); i++)
        is_found = is_moduledata(file, table, ((const uint64_t *)pointers.bytes)[i], words);
    buffer_deinit(&pointers);
    return is_found;
}

static bool has_sound_trees(const struct pm_elf *file, const struct go_table *table) {
    unsigned checked = 0;
    for (uint64_t n = 0; n < go_field(table, GO_FUNCTION_COUNT) && checked < TREES_CHECKED; n++) {
        struct go_function function = go_function_number(table, n);
        if (tree_of(table, function) == NO_DATA)
            continue;
        if (!call_number(file, table, function, 0).name)
            return false;
        checked++;
    }
    return true;
}

// The header's own word for the start of the text is 0 until it is relocated, and always from Go
// 1.26 on. So that is taken from the moduledata.
void find_go_table(struct pm_elf *file) {
    file->is_go =
        has_section(file->elf, ".go.buildinfo") || has_section(file->elf, ".note.go.buildid");
    struct go_table table = file->is_go ? table_in(file) : (struct go_table){0};
    uint64_t words[MODULE_WORDS];
    if (!table.bytes || !find_moduledata(file, &table, words))
        return;
    table.text_start = words[MODULE_TEXT];
    for (size_t i = MODULE_FIRST_GOFUNC; i < MODULE_WORDS && !table.gofunc; i++) {
        table.gofunc = words[i];
        if (!has_sound_trees(file, &table))
            table.gofunc = 0;
    }
    file->go = table;
}
