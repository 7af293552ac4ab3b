// Makes rules from the table that Go's runtime unwinds by, which stripping leaves in place.
//
// Go's .debug_frame has the same frame sizes, but does not say which functions change stacks. The
// layout is that of Go 1.18 and later, in the runtime's symtab.go.
#include "base/span.h"
#include "elf/file.h"

#define MAGIC_1_18 0xfffffff0
#define MAGIC_1_20 0xfffffff1

enum { TOP_FRAME = 1, WRITES_SP = 2, IS_ASSEMBLY = 4 };
// The header's fields, and a function's, by their offsets.
enum {
    QUANTUM = 6,
    FUNCTION_COUNT = 8,
    TEXT_START = 24,
    NAMES = 32,
    PC_TABLES = 56,
    FUNCTIONS = 64,
    HEADER_SIZE = 72
};
enum { NAME = 4, PCSP = 16, FLAGS_1_18 = 37, FLAGS_1_20 = 41 };

// Reads a number, or gives 0 for what lies outside the table.
static uint64_t number_at(const struct go_table *table, uint64_t at, size_t size) {
    uint64_t number = 0;
    if (at < table->size && size <= table->size - at)
        memcpy(&number, table->bytes + at, size);
    return number;
}

static bool is_named(const struct go_table *table, uint64_t record, const char *name) {
    uint64_t at = number_at(table, NAMES, 8) + number_at(table, record + NAME, 4);
    uint64_t size = strlen(name) + 1;
    return at < table->size && size <= table->size - at && !memcmp(table->bytes + at, name, size);
}

static bool has_header(const struct go_table *table) {
    uint64_t magic = number_at(table, 0, 6);
    uint64_t count = number_at(table, FUNCTION_COUNT, 8);
    return (magic == MAGIC_1_18 || magic == MAGIC_1_20) && number_at(table, 7, 1) == 8 && count &&
           count < table->size / 8 && number_at(table, NAMES, 8) >= HEADER_SIZE &&
           number_at(table, FUNCTIONS, 8) < table->size;
}

// The header's own word is 0 until it is relocated, and always from Go 1.26 on.
static uint64_t text_start(const struct pm_elf *file, const struct go_table *table,
                           uint64_t text_section) {
    if (number_at(table, TEXT_START, 8))
        return number_at(table, TEXT_START, 8);
    if (!has_section(file->elf, ".init"))
        return text_section;  // a C linker puts its own code first
    const struct symbol *symbols = (const struct symbol *)file->symbols.bytes;
    for (size_t i = 0; i < pm_elf_symbol_count(file); i++) {
        // Another symbol may have taken the place of runtime.text, so a function's own start must
        // do.
        if (strcmp(symbols[i].name, "runtime.main"))
            continue;
        for (uint64_t n = 0, functions = number_at(table, FUNCTIONS, 8);
             n < number_at(table, FUNCTION_COUNT, 8); n++)
            if (is_named(table, functions + number_at(table, functions + 8 * n + 4, 4),
                         symbols[i].name))
                return symbols[i].start - number_at(table, functions + 8 * n, 4);
    }
    return 0;
}

void find_go_table(struct pm_elf *file) {
    GElf_Shdr section;
    const char *name;
    struct go_table found = {0};
    uint64_t text_section = 0;
    for (Elf_Scn *scn = NULL; (scn = next_section(file->elf, scn, &section, &name));) {
        if (!strcmp(name, ".text"))
            text_section = section.sh_addr;
        // A C linker merges it into this section, in a position-independent file.
        Elf_Data *data = strstr(name, ".gopclntab") || !strcmp(name, ".data.rel.ro")
                             ? elf_rawdata(scn, NULL)
                             : NULL;
        for (size_t at = 0; data && data->d_buf && at < data->d_size && !found.bytes; at += 8) {
            struct go_table table = {(const uint8_t *)data->d_buf + at, data->d_size - at, 0};
            if (has_header(&table))
                found = table;
        }
    }
    if (found.bytes && (found.text_start = text_start(file, &found, text_section)))
        file->go = found;
}

struct function {
    uint64_t record;  // its place in the table
    uint64_t start;   // its address
};

static bool find_function(const struct go_table *table, uint64_t address,
                          struct function *function) {
    uint64_t functions = number_at(table, FUNCTIONS, 8), offset = address - table->text_start;
    uint64_t low = 0;
    uint64_t high = number_at(table, FUNCTION_COUNT, 8);
    if (offset < number_at(table, functions, 4) ||
        offset >= number_at(table, functions + 8 * high, 4))
        return false;
    while (high - low > 1) {
        uint64_t middle = low + (high - low) / 2;
        if (number_at(table, functions + 8 * middle, 4) <= offset)
            low = middle;
        else
            high = middle;
    }
    function->start = table->text_start + number_at(table, functions + 8 * low, 4);
    function->record = functions + number_at(table, functions + 8 * low + 4, 4);
    return true;
}

// How far the function has lowered the stack pointer at an address, or -1.
static int32_t frame_size(const struct go_table *table, struct function function,
                          uint64_t address) {
    uint64_t pcsp = number_at(table, function.record + PCSP, 4),
             at = number_at(table, PC_TABLES, 8) + pcsp;
    if (!pcsp || at >= table->size)
        return -1;
    struct span steps = {table->bytes + at, table->bytes + table->size};
    uint32_t size = UINT32_MAX;
    for (uint64_t end = function.start; end <= address;) {
        uint64_t zigzag, length;
        if (!take_varint(&steps, &zigzag) || !zigzag || !take_varint(&steps, &length))
            return -1;
        size += (uint32_t)(-(zigzag & 1) ^ (zigzag >> 1));
        end += length * number_at(table, QUANTUM, 1);
    }
    return size < INT32_MAX / 2 ? (int32_t)size : -1;
}

// The return address lies above the frame, and the caller's rbp is the frame's top word.
static void for_x86(const struct pm_elf *file, struct site site, int32_t size, bool is_assembly,
                    struct rule *rule) {
    as_leaf(file, size, rule);
    uint64_t next = site.is_return ? 0 : bytes_at(file, site, 0, 4);
    uint64_t start = next & 0xffffff;
    bool is_about_to_save = (next & 0xff3fffff) == 0x242c8948;  // mov [rsp+n], rbp
    if (!size || is_about_to_save)
        return;
    add_load(rule, X86_FP, CFA, -16);
    // lea rbp, [rsp+n]; mov rbp, rsp
    bool is_about_to_link = (next & 0xff3fffff) == 0x242c8d48 || start == 0xe58948;
    bool may_have_unlinked = (start | 0x200) == 0xc48348;  // add rsp, n
    rule->record_offset = -16;
    rule->flags |= RULE_HAS_RECORD;
    if (site.is_return || !(is_assembly || is_about_to_link || may_have_unlinked))
        rule->flags |= RULE_IS_LINKED;
}

// The return address is the frame's lowest word, and the record begins just below that.
static void for_arm64(const struct pm_elf *file, struct site site, int32_t size,
                      struct rule *rule) {
    as_leaf(file, size, rule);
    if (!size)
        return;
    rule->count = 0;
    add_load(rule, PC, CFA, -size);
    rule->saves[rule->count++] = (struct term){.target = ARM64_FP, .base = CFA, .offset = -8};
    rule->record_offset = -size - 8;
    if (site.is_return)
        rule->flags |= RULE_HAS_RECORD | RULE_IS_LINKED;
}

static enum rule_kind kind_when_writing_sp(int32_t frame_size, bool is_return) {
    if (!frame_size)
        return RULE_CHANGES_STACKS;
    return is_return ? RULE_FRAME_POINTER : RULE_UNPROVEN;
}

bool from_go_table(const struct pm_elf *file, struct site site, struct rule *rule) {
    const struct go_table *table = &file->go;
    struct function function;
    if (!table->bytes || !find_function(table, site.address - site.is_return, &function))
        return false;
    uint64_t flags = number_at(
        table, function.record + (number_at(table, 0, 4) == MAGIC_1_18 ? FLAGS_1_18 : FLAGS_1_20),
        1);
    // The runtime makes up calls, to preempt and to panic, so a return address stands for itself.
    int32_t size = frame_size(table, function, site.address);
    bool is_top = flags & TOP_FRAME && !is_named(table, function.record, "runtime.sigtramp");
    // What mcall calls has left its goroutine for good.
    if (is_top || (site.is_return && is_named(table, function.record, "runtime.mcall")))
        rule->kind = RULE_OUTERMOST;
    else if (size < 0)
        return false;
    else if (flags & WRITES_SP)
        rule->kind = kind_when_writing_sp(size, site.is_return);
    else if (is_arm64(file))
        for_arm64(file, site, size, rule);
    else
        for_x86(file, site, size, flags & IS_ASSEMBLY, rule);
    return true;
}
