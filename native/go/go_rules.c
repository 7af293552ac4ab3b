// Makes unwind rules from Go's own table.
//
// Go's .debug_frame has the same frame sizes, but does not say which functions change stacks.
#include "go/go_table.h"

enum { TOP_FRAME = 1, WRITES_SP = 2, IS_ASSEMBLY = 4 };

static bool is_named(const struct go_table *table, struct go_function function, const char *name) {
    const char *own = go_text(table, GO_NAMES, go_attribute(table, function, GO_NAME));
    return own && !strcmp(own, name);
}

// How far the function has lowered the stack pointer at an address, or -1.
static int32_t frame_size(const struct go_table *table, struct go_function function,
                          uint64_t address) {
    int32_t size = go_value_at(table, function, go_attribute(table, function, GO_PCSP), address);
    return size < INT32_MAX / 2 ? size : -1;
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
    struct go_function function;
    if (!go_function_at(table, site.address - site.is_return, &function))
        return false;
    uint8_t flags = go_flags(table, function);
    // The runtime makes up calls, to preempt and to panic, so a return address stands for itself.
    int32_t size = frame_size(table, function, site.address);
    bool is_top = flags & TOP_FRAME && !is_named(table, function, "runtime.sigtramp");
    // What mcall calls has left its goroutine for good.
    if (is_top || (site.is_return && is_named(table, function, "runtime.mcall")))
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
