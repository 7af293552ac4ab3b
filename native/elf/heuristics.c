// Makes rules from the instructions themselves, where no table covers them.
#include "elf/file.h"
#include "elf/lookahead.h"

#define ENTRY_STUB 96  // the most bytes from the entry point to the last call of what is there
#define PROLOGUE 32    // the most bytes from saving a record to pointing to it
#define NEARBY (16 << 10)
#define ARM64_CONTEXT 312  // from the stack pointer to the registers in a signal's frame
#define X86_CONTEXT 40

// Up to eight bytes at a distance from the site, or 0 if the file has none there.
uint64_t bytes_at(const struct pm_elf *file, struct site site, int64_t distance, size_t size) {
    size_t file_size = 0;
    const char *content = elf_rawfile(file->elf, &file_size);
    uint64_t at = site.offset + (uint64_t)distance;
    uint64_t bytes = 0;
    if (content && at < file_size && size <= file_size - at)
        memcpy(&bytes, content + at, size);
    return bytes;
}

void add_load(struct rule *rule, unsigned target, unsigned base, int32_t offset) {
    rule->saves[rule->count++] = (struct term){(uint8_t)target, (uint8_t)base, true, 0, offset};
}

// Makes the rule for a function that has pushed this much, and changed no register that its caller
// needs.
void as_leaf(const struct pm_elf *file, int32_t pushed, struct rule *rule) {
    *rule = (struct rule){.kind = RULE_TERMS};
    if (is_arm64(file)) {
        rule->cfa = (struct term){.base = ARM64_SP, .offset = pushed};
        rule->saves[rule->count++] = (struct term){.target = PC, .base = ARM64_LR};
    } else {
        rule->cfa = (struct term){.base = X86_SP, .offset = pushed + 8};
        add_load(rule, PC, CFA, -8);
    }
}

// mov x8, #139; svc #0, or mov rax, 15; syscall.
static bool is_sigreturn(const struct pm_elf *file, struct site site, int64_t back) {
    if (is_arm64(file))
        return bytes_at(file, site, -back, 8) == 0xd4000001d2801168;
    return bytes_at(file, site, -back, 7) == 0x0fc0c748 &&
           bytes_at(file, site, 7 - back, 2) == 0x050f;
}

// The trampolines of arm64's vDSO, of musl and of Go have no tables.
bool for_sigreturn(const struct pm_elf *file, struct site site, struct rule *rule) {
    int64_t second = is_arm64(file) ? 4 : 7;
    int64_t end = is_arm64(file) ? 8 : 9;
    if (!is_sigreturn(file, site, 0) &&
        (site.is_return || (!is_sigreturn(file, site, second) && !is_sigreturn(file, site, end))))
        return false;
    *rule = (struct rule){.kind = RULE_TERMS,
                          .flags = RULE_IS_SIGNAL,
                          .cfa.base = is_arm64(file) ? ARM64_SP : X86_SP};
    static const uint8_t x86_order[] = {8, 9,      10, 11, 12, 13, 14,     15, 5,
                                        4, X86_FP, 3,  1,  0,  2,  X86_SP, PC};
    if (is_arm64(file))
        for (int reg = 19; reg <= PC; reg++)
            add_load(rule, (unsigned)reg, CFA, ARM64_CONTEXT + 8 * reg);
    else
        for (int i = 0; i < (int)sizeof x86_order; i++)
            add_load(rule, x86_order[i], CFA, X86_CONTEXT + 8 * i);
    return true;
}

// The length of an x86 `call r/m` that begins here, or 0.
static int64_t indirect_call_size(const struct pm_elf *file, struct site site, int64_t distance) {
    uint64_t bytes = bytes_at(file, site, distance, 2);
    uint64_t mode = bytes >> 14;
    uint64_t base = bytes >> 8 & 7;
    if ((bytes & 0x38ff) != 0x10ff)
        return 0;
    bool has_index = mode != 3 && base == 4;
    if (has_index)
        base = bytes_at(file, site, distance + 2, 1) & 7;
    int displacement = 0;
    if (mode == 1)
        displacement = 1;
    else if (mode == 2 || (!mode && base == 5))
        displacement = 4;
    return 2 + has_index + displacement;
}

// A return address follows a call. Bad tables, and a frame pointer that is none, seldom lead to one
// that does.
void check_call(const struct pm_elf *file, struct site site, struct rule *rule) {
    bool is_direct;
    bool is_indirect = false;
    if (is_arm64(file)) {
        uint64_t last = bytes_at(file, site, -4, 4);
        is_direct = (last & 0xfc000000) == 0x94000000;    // bl
        is_indirect = (last & 0xfefff000) == 0xd63f0000;  // blr, and its authenticating forms
    } else {
        is_direct = bytes_at(file, site, -5, 1) == 0xe8;
        for (int64_t size = 2; size <= 7; size++)
            is_indirect |= indirect_call_size(file, site, -size) == size;
    }
    if (is_indirect)
        rule->flags |= RULE_AFTER_INDIRECT;
    else if (!is_direct)
        rule->kind = RULE_NO_FRAME;
}

// Only GNU ld on x86 writes tables for the PLT. The first entry of a lazy one pushes more, and goes
// to the dynamic linker.
static int32_t pushed_in_plt(const struct pm_elf *file, struct site site, int64_t within) {
    if (is_arm64(file)) {
        for (int64_t back = 4; within < 32 && back <= within; back += 4)
            if (bytes_at(file, site, -back, 4) == 0xa9bf7bf0)
                return 16;  // stp x16, x30, [sp, #-16]!
        return 0;
    }
    if (within < 16 && bytes_at(file, site, -within, 2) == 0x35ff)
        return within ? 16 : 8;
    // mold's first entry: endbr64; push r11; push [rip+n]
    if (within < 32 && bytes_at(file, site, 4 - within, 4) == 0x35ff5341)
        return 8 * (within >= 6) + 8 * (within >= 12);
    return within % 16 >= 9 && bytes_at(file, site, -5, 1) == 0x68 ? 8 : 0;
}

// .init and .fini are one function each, and are often the first of their file to be touched.
static bool for_linkers_code(const struct pm_elf *file, struct site site, struct rule *rule) {
    GElf_Shdr section;
    const char *name;
    for (Elf_Scn *scn = NULL; (scn = next_section(file->elf, scn, &section, &name));) {
        uint64_t within = site.address - section.sh_addr;
        bool is_start = !within && (!strcmp(name, ".init") || !strcmp(name, ".fini"));
        if (!is_start && !(is_plt(name) && within < section.sh_size))
            continue;
        as_leaf(file, is_start ? 0 : pushed_in_plt(file, site, (int64_t)within), rule);
        return true;
    }
    return false;
}

// mov rbp, rsp, or add x29, sp, #n.
static bool sets_frame_pointer(const struct pm_elf *file, struct site site, int64_t distance) {
    if (is_arm64(file))
        return (bytes_at(file, site, distance, 4) & 0xffc003ff) == 0x910003fd;
    uint64_t bytes = bytes_at(file, site, distance, 3);
    return bytes == 0xe58948 || bytes == 0xec8b48;
}

static bool has_prologues(const struct pm_elf *file, struct site site, int64_t from, int64_t to,
                          int wanted) {
    for (int64_t at = from; at < to && wanted; at += is_arm64(file) ? 4 : 1)
        wanted -= sets_frame_pointer(file, site, at);
    return !wanted;
}

static bool is_v8_builtin(const struct symbol *function) {
    return function && !strncmp(function->name, "Builtins_", 9);
}

static bool keeps_frame_pointer(const struct pm_elf *file, struct site site,
                                const struct symbol *function) {
    // Most of Go does, and V8's builtins either do or run in their caller's frame.
    if (file->is_go || is_v8_builtin(function))
        return true;
    // The C runtime's start-up code brings one such prologue to any file.
    if (!function)
        return has_prologues(file, site, -NEARBY, NEARBY, 2);
    int64_t start = (int64_t)(function->start - site.address);
    return has_prologues(file, site, start, start < -NEARBY ? start + NEARBY : 0, 1);
}

// Whether the frame pointer is soon to be set. A prologue saves the record before it points to it.
bool is_in_arm64_prologue(const struct pm_elf *file, struct site site) {
    return has_prologues(file, site, 0, PROLOGUE, 1);
}

// Each goroutine begins as if called from between the nop and the call of runtime.goexit.
static bool is_goexit(const struct pm_elf *file, struct site site) {
    if (!is_arm64(file))
        return bytes_at(file, site, -1, 2) == 0xe890 && bytes_at(file, site, 5, 1) == 0x90;
    return bytes_at(file, site, -4, 4) == 0xaa0003e0 && bytes_at(file, site, 0, 4) >> 26 == 0x25;
}

// Old linkers give any library an entry point. A dynamic linker is known by what it defines.
static bool is_started(const struct pm_elf *file) {
    const struct symbol *symbols = (const struct symbol *)file->symbols.bytes;
    if (file->header.e_type == ET_EXEC || has_section(file->elf, ".interp"))
        return true;
    for (size_t i = 0; i < pm_elf_symbol_count(file); i++)
        if (!strncmp(symbols[i].name, "__tls_get_addr", 14))
            return true;
    return false;
}

static bool is_at_entry(const struct pm_elf *file, struct site site,
                        const struct symbol *function) {
    uint64_t entry = file->header.e_entry;
    bool is_near = site.address - entry <= (site.is_return ? ENTRY_STUB : 0);
    bool is_stub = !function || function == symbol_at(&file->symbols, entry) ||
                   !strcmp(function->name, "_dl_start_user");
    return entry && is_near && is_stub && is_started(file);
}

bool follows_x86_syscall(const struct pm_elf *file, struct site site) {
    return !is_arm64(file) && !site.is_return && bytes_at(file, site, -2, 2) == 0x050f;
}

// bti c, or the nop that stands for it.
bool is_at_arm64_landing_pad(const struct pm_elf *file, struct site site) {
    uint64_t word = bytes_at(file, site, 0, 4);
    return is_arm64(file) && !site.is_return && (word == 0xd503245f || word == 0xd503201f);
}

static struct rule read_from_code(const struct pm_elf *file, struct site site,
                                  const struct symbol *function) {
    size_t size = 0;
    struct code code = {(const uint8_t *)elf_rawfile(file->elf, &size), 0, 0, is_arm64(file)};
    if (code.bytes)
        code.size = size;
    if (function)
        code.function_end = site.offset + (function->end - site.address);
    struct rule rule = look_ahead(&code, site.offset, site.is_return);
    if (rule.kind == RULE_FRAME_POINTER)
        return rule;
    bool is_sure = rule.kind == RULE_TERMS && !(rule.flags & RULE_IS_GUESS);
    if (!keeps_frame_pointer(file, site, function))
        return is_sure ? rule : (struct rule){.kind = RULE_UNKNOWN};
    bool saves_rbp_first = !is_arm64(file) && rule.count == 2 && rule.saves[1].offset == -16;
    if (is_sure && saves_rbp_first && function && site.is_return) {
        rule.flags |= RULE_HAS_RECORD;
        rule.record_offset = -16;
    }
    return rule;
}

void for_bare_code(const struct pm_elf *file, struct site site, struct rule *rule) {
    const struct symbol *function = symbol_at(&file->symbols, site.address - site.is_return);
    if (is_at_entry(file, site, function) ||
        (site.is_return && file->is_go && is_goexit(file, site)))
        rule->kind = RULE_OUTERMOST;
    else if (!site.is_return && for_linkers_code(file, site, rule))
        return;
    else if (function && function->start == site.address && !site.is_return &&
             !is_v8_builtin(function))
        as_leaf(file, 0, rule);
    else
        *rule = read_from_code(file, site, function);
}
