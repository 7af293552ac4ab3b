// Turns what libdw reads from .eh_frame and .debug_frame into rules.
#include <dwarf.h>

#include "elf/file.h"

#define DEEPEST 16
#define NO_BASE 0xff
#define I386_FP 5

// What an expression comes to, with the pc known: base + offset, or what is there plus an addend.
struct value {
    uint8_t base;
    bool is_load;
    uint64_t offset, addend;
};

static bool is_constant(struct value value) {
    return value.base == NO_BASE;
}

static struct value constant(uint64_t number) {
    return (struct value){.base = NO_BASE, .offset = number};
}

static struct value plus(struct value value, uint64_t more) {
    if (value.is_load)
        value.addend += more;
    else
        value.offset += more;
    return value;
}

static bool push_register(const struct pm_elf *file, uint64_t reg, uint64_t offset, uint64_t pc,
                          struct value *to) {
    unsigned count = is_arm64(file) ? 32 : 16;  // and the pc comes next
    *to = reg == count ? constant(pc + offset)
                       : (struct value){.base = (uint8_t)reg, .offset = offset};
    return reg <= count;
}

static bool push(const struct pm_elf *file, const Dwarf_Op *op, uint64_t pc, struct value *to) {
    unsigned atom = op->atom;
    if (atom >= DW_OP_breg0 && atom <= DW_OP_breg31)
        return push_register(file, atom - DW_OP_breg0, op->number, pc, to);
    if (atom == DW_OP_bregx)
        return push_register(file, op->number, op->number2, pc, to);
    if (atom == DW_OP_regx)
        return push_register(file, op->number, 0, pc, to);
    if (atom == DW_OP_call_frame_cfa)
        *to = (struct value){.base = CFA};
    else if (atom >= DW_OP_lit0 && atom <= DW_OP_lit31)
        *to = constant(atom - DW_OP_lit0);
    else if (atom >= DW_OP_const1u && atom <= DW_OP_consts)
        *to = constant(op->number);
    else
        return false;
    return true;
}

// A PLT's expression does sums with the pc. Nothing that compilers write does more with a register
// than add.
static bool combine(unsigned atom, struct value *left, struct value right) {
    if (atom == DW_OP_plus && is_constant(*left)) {
        *left = plus(right, left->offset);
        return true;
    }
    if (!is_constant(right))
        return false;
    uint64_t a = left->offset;
    uint64_t b = right.offset;
    if (atom == DW_OP_plus || atom == DW_OP_minus) {
        *left = plus(*left, atom == DW_OP_plus ? b : -b);
        return true;
    }
    if (!is_constant(*left))
        return false;
    switch (atom) {
    case DW_OP_and:
        *left = constant(a & b);
        return true;
    case DW_OP_mul:
        *left = constant(a * b);
        return true;
    case DW_OP_shl:
        *left = constant(a << (b & 63));
        return true;
    case DW_OP_ge:
        *left = constant((int64_t)a >= (int64_t)b);
        return true;
    default:
        return false;
    }
}

static bool dereference(struct value *value) {
    if (is_constant(*value) || value->is_load)
        return false;
    value->is_load = true;
    return true;
}

static bool evaluate(const struct pm_elf *file, const Dwarf_Op *ops, size_t count, uint64_t pc,
                     struct value *result) {
    struct value stack[DEEPEST];
    size_t depth = 0;
    for (const Dwarf_Op *op = ops; op < ops + count; op++) {
        if (depth < DEEPEST && push(file, op, pc, &stack[depth]))
            depth++;
        else if (!depth)
            return false;
        else if (op->atom == DW_OP_plus_uconst)
            stack[depth - 1] = plus(stack[depth - 1], op->number);
        else if (op->atom == DW_OP_deref && dereference(&stack[depth - 1]))
            continue;
        else if (depth > 1 && combine(op->atom, &stack[depth - 2], stack[depth - 1]))
            depth--;
        else if (op->atom != DW_OP_stack_value)
            return false;
    }
    if (!depth)
        return false;
    *result = stack[depth - 1];
    return !is_constant(*result) && (int64_t)result->offset == (int32_t)result->offset &&
           (int64_t)result->addend == (int32_t)result->addend;
}

static struct term term_of(unsigned target, struct value value) {
    return (struct term){(uint8_t)target, value.base, value.is_load, 0, (int32_t)value.offset};
}

enum saving { SAVED, UNCHANGED, UNDEFINED, UNREADABLE };

static enum saving read_save(const struct pm_elf *file, Dwarf_Frame *frame, int reg, uint64_t pc,
                             struct value *value) {
    Dwarf_Op room[3], *ops;
    size_t count;
    if (dwarf_frame_register(frame, reg, room, &ops, &count))
        return UNREADABLE;
    if (!count)
        return ops ? UNDEFINED : UNCHANGED;
    bool is_value = ops[count - 1].atom == DW_OP_stack_value || ops[count - 1].atom == DW_OP_regx;
    return evaluate(file, ops, count, pc, value) && (is_value || dereference(value)) &&
                   !value->addend
               ? SAVED
               : UNREADABLE;
}

static void note_record(const struct pm_elf *file, struct term address, struct rule *rule) {
    for (const struct term *save = rule->saves; save < rule->saves + rule->count; save++) {
        if (save->target != (is_arm64(file) ? ARM64_FP : X86_FP) || !save->is_load)
            continue;
        bool is_pair =
            save->base == CFA && address.base == CFA && address.offset - 8ll == save->offset;
        // On x86 any function may save rbp first. One that realigns its stack copies the return
        // address too.
        bool is_pointed_to = rule->cfa.base == X86_FP && rule->cfa.offset == 16;
        if (is_arm64(file)
                ? is_pair
                : (is_pair && is_pointed_to) || (save->base == X86_FP && !save->offset)) {
            rule->flags |= RULE_HAS_RECORD;
            rule->record_offset = save->offset;
        }
    }
}

// glibc's table for lazy binding on arm64 leaves out the two words that the PLT has pushed. No
// sound one has the return address above the frame.
static void mend_resolver(const struct pm_elf *file, struct rule *rule) {
    const struct term *address = &rule->saves[0];
    if (!is_arm64(file) || rule->cfa.base != ARM64_SP || address->base != CFA ||
        address->offset != 8)
        return;
    rule->cfa_addend = 16;
    for (struct term *save = rule->saves; save < rule->saves + rule->count; save++)
        if (save->base == CFA && save->offset > INT32_MIN + 16)
            save->offset -= 16;
}

static enum rule_kind convert(const struct pm_elf *file, Dwarf_Frame *frame, uint64_t pc,
                              struct rule *rule) {
    bool is_signal = false;
    int column = dwarf_frame_info(frame, NULL, NULL, &is_signal);
    if (is_signal)
        rule->flags |= RULE_IS_SIGNAL;
    struct value value = {.base = ARM64_LR};  // where a leaf has its return address
    enum saving saving = read_save(file, frame, column, pc, &value);
    if (saving == UNDEFINED)
        return RULE_OUTERMOST;
    if (saving == UNREADABLE || (saving == UNCHANGED && !(is_arm64(file) && column == ARM64_LR)))
        return RULE_UNKNOWN;
    struct term address = term_of(PC, value);

    Dwarf_Op *ops;
    size_t count;
    if (dwarf_frame_cfa(frame, &ops, &count) || !evaluate(file, ops, count, pc, &value) ||
        value.base == CFA)
        return RULE_UNKNOWN;
    rule->cfa = term_of(0, value);
    rule->cfa_addend = (int32_t)value.addend;
    rule->saves[rule->count++] = address;
    // Registers that a call may change are of no use to a caller. libdw calls rbx undefined by
    // default, so that is taken to mean unchanged.
    int sp = is_arm64(file) ? ARM64_SP : X86_SP;
    for (int reg = is_arm64(file) ? 19 : 0; reg < (is_arm64(file) ? 32 : 16); reg++) {
        saving = read_save(file, frame, reg, pc, &value);
        if (saving == UNREADABLE)
            return RULE_UNKNOWN;
        bool is_usual = reg == sp && value.base == CFA && !value.is_load && !value.offset;
        if (saving == SAVED && !is_usual)
            rule->saves[rule->count++] = term_of((unsigned)reg, value);
    }
    note_record(file, address, rule);
    mend_resolver(file, rule);
    return RULE_TERMS;
}

// Stacks of 32-bit programs are not copied, so all that matters is whether ebp leads to the caller.
static enum rule_kind convert_i386(const struct pm_elf *file, Dwarf_Frame *frame, uint64_t pc) {
    struct value value;
    if (read_save(file, frame, dwarf_frame_info(frame, NULL, NULL, NULL), pc, &value) == UNDEFINED)
        return RULE_OUTERMOST;
    if (read_save(file, frame, I386_FP, pc, &value) != SAVED)
        return RULE_UNKNOWN;
    if (value.base == I386_FP && !value.offset)
        return RULE_FRAME_POINTER;  // it has realigned its stack
    Dwarf_Op *ops;
    size_t count;
    bool has_cfa = !dwarf_frame_cfa(frame, &ops, &count) && evaluate(file, ops, count, pc, &value);
    return has_cfa && value.base == I386_FP && !value.is_load && value.offset == 8
               ? RULE_FRAME_POINTER
               : RULE_UNKNOWN;
}

// Opening DWARF unpacks all of it, so that is done only for a file that has the section.
static Dwarf_CFI *debug_frames(struct pm_elf *file) {
    if (!file->has_sought_debug_frames) {
        file->has_sought_debug_frames = true;
        Elf *both[] = {file->elf, file->debug};
        for (size_t i = 0; i < 2 && !file->frames_dwarf; i++)
            if (has_section(both[i], ".debug_frame") || has_section(both[i], ".zdebug_frame"))
                file->frames_dwarf = begin_dwarf(file, both[i]);
    }
    return dwarf_getcfi(file->frames_dwarf);
}

static bool from_tables(struct pm_elf *file, uint64_t address, struct rule *rule) {
    Dwarf_Frame *frame;
    if (dwarf_cfi_addrframe(file->unbolted_frames, address, &frame) &&
        dwarf_cfi_addrframe(file->frames, address, &frame) &&
        (file->is_go || dwarf_cfi_addrframe(debug_frames(file), address, &frame)))
        return false;
    rule->kind = file->header.e_machine == EM_386 ? convert_i386(file, frame, address)
                                                  : convert(file, frame, address, rule);
    free(frame);
    return true;
}

static bool is_linked(const struct pm_elf *file, struct site site, const struct rule *rule) {
    if (!(rule->flags & RULE_HAS_RECORD))
        return false;
    if (site.is_return || rule->cfa.base == (is_arm64(file) ? ARM64_FP : X86_FP))
        return true;
    return is_arm64(file) && !is_in_arm64_prologue(file, site);
}

static void for_64_bits(struct pm_elf *file, struct site site, struct rule *rule) {
    if (for_sigreturn(file, site, rule))
        return;
    // It is only after its landing pad that the resolver's table shows what it is.
    uint64_t address =
        site.address - site.is_return + (is_at_arm64_landing_pad(file, site) ? 4 : 0);
    if (!from_tables(file, address, rule)) {
        if (from_go_table(file, site, rule))
            return;
        // glibc's table for clone stops short of the system call, since it would not hold for the
        // child.
        if (!follows_x86_syscall(file, site) || !from_tables(file, site.address - 3, rule))
            for_bare_code(file, site, rule);
    }
    if (is_linked(file, site, rule))
        rule->flags |= RULE_IS_LINKED;
    // The Go runtime makes up calls.
    bool may_be_go = file->is_go && !file->go.bytes;
    if (site.is_return && !(rule->flags & RULE_IS_SIGNAL) && !may_be_go)
        check_call(file, site, rule);
}

static struct rule rule_at(struct pm_elf *file, uint64_t offset, bool is_return) {
    struct site site = {.is_return = is_return, .offset = offset + is_return};
    if (file->header.e_type == ET_REL || !pm_elf_address(file, offset, &site.address))
        return (struct rule){.kind = RULE_GENERATED};
    site.address += is_return;
    struct rule rule = {.kind = RULE_UNKNOWN};
    if (file->header.e_machine == EM_X86_64 || is_arm64(file))
        for_64_bits(file, site, &rule);
    else if (file->header.e_machine == EM_386)
        from_tables(file, site.address - is_return, &rule);
    return rule.kind == RULE_TERMS ? rule : (struct rule){.kind = rule.kind};
}

size_t pm_elf_rules(struct pm_elf *file, const uint64_t *sites, size_t count, uint8_t *to) {
    _Static_assert(sizeof(struct rule) <= PM_RULE_SIZE, "callers make room by that");
    if (!file->has_sought_frames) {
        file->has_sought_frames = true;
        file->frames = dwarf_getcfi_elf(file->elf);
        file->unbolted_frames = file->unbolted ? dwarf_getcfi_elf(file->unbolted) : NULL;
    }
    size_t size = 0;
    for (size_t i = 0; i < count; i++) {
        struct rule rule = rule_at(file, sites[i] >> 1, sites[i] & 1);
        memcpy(to + size, &rule, rule_size(&rule));
        size += rule_size(&rule);
    }
    return size;
}
