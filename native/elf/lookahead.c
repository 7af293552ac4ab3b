#include "elf/lookahead.h"

#include <unistd.h>

#include "code/instruction.h"
#include "elf/api.h"
#include "unwind/api.h"
#include "unwind/host.h"

#define MAX_INSTRUCTIONS 2000
#define MAX_PATHS 64
#define VISITED_BITS 65536
#define LARGEST_FRAME (16 << 20)
#define NO_CALL INT64_MIN

// What `origin` held at the pc, plus an offset; or the word at that address.
struct value {
    enum frame_register origin;  // OTHER_REGISTER if it is not known
    bool is_load;
    int64_t offset;
};

static const struct value unknown = {.origin = OTHER_REGISTER};

struct save {
    struct value address, content;
};

struct path {
    uint64_t at;
    struct value registers[OTHER_REGISTER];
    struct save saves[OTHER_REGISTER];  // where the path has first stored each
    int64_t call_offset;                // the highest stack pointer at any call so far
};

struct paths {
    struct path items[MAX_PATHS];
    unsigned count;
};

struct search {
    const struct code *code;
    // A call may never return, and what follows it may be no part of the function. So those paths
    // come last.
    struct paths now, after_calls;
    uint8_t visited[VISITED_BITS / 8];
    unsigned instructions;
    struct rule rule;  // the best so far
};

static bool is_stack_address(struct value value) {
    return value.origin == STACK_POINTER && !value.is_load;
}

static bool is_stack_slot(struct value value) {
    return value.origin == STACK_POINTER && value.is_load && value.offset >= 0;
}

static bool is_same(struct value a, struct value b) {
    return a.origin != OTHER_REGISTER && a.origin == b.origin && a.is_load == b.is_load &&
           a.offset == b.offset;
}

static struct value address_in(const struct path *path, struct effect effect) {
    if (effect.base == OTHER_REGISTER || path->registers[effect.base].is_load)
        return unknown;
    struct value value = path->registers[effect.base];
    if (effect.offset < -LARGEST_FRAME || effect.offset > LARGEST_FRAME)
        return unknown;
    value.offset += effect.offset;
    return value.offset < -LARGEST_FRAME || value.offset > LARGEST_FRAME ? unknown : value;
}

static void apply(struct path *path, struct effect effect) {
    struct value address = address_in(path, effect);
    struct value *reg = &path->registers[effect.reg];
    struct save *save = &path->saves[effect.reg];
    switch (effect.kind) {
    case ASSIGNS:
        *reg = address;
        break;
    case LOADS:
        *reg = is_same(address, save->address)
                   ? save->content
                   : (struct value){address.origin, true, address.offset};
        break;
    case STORES:
        if (save->address.origin == OTHER_REGISTER)
            *save = (struct save){address, *reg};
        break;
    }
}

static void add_save(struct rule *rule, unsigned target, int64_t offset, int64_t cfa) {
    rule->saves[rule->count++] =
        (struct term){(uint8_t)target, CFA, true, 0, (int32_t)(offset - cfa)};
}

// Makes the rule for a path that leaves its function here. Returns false if it cannot be doing so.
static bool leave(const struct search *search, const struct path *path, struct rule *rule) {
    bool is_arm64 = search->code->is_arm64;
    struct value sp = path->registers[STACK_POINTER];
    struct value fp = path->registers[FRAME_POINTER];
    struct value address =
        is_arm64 ? path->registers[LINK_REGISTER] : (struct value){STACK_POINTER, true, sp.offset};
    // A function that calls has a frame. Without one, the path has run on into the next function.
    if (!is_stack_address(sp) || sp.offset < 0 || sp.offset <= path->call_offset)
        return false;

    int64_t cfa = sp.offset + (is_arm64 ? 0 : 8);
    *rule = (struct rule){.kind = RULE_TERMS, .flags = RULE_IS_READ};
    rule->cfa = (struct term){.base = is_arm64 ? ARM64_SP : X86_SP, .offset = (int32_t)cfa};
    if (is_stack_slot(address))
        add_save(rule, PC, address.offset, cfa);
    else if (is_same(address, (struct value){.origin = LINK_REGISTER}))
        rule->saves[rule->count++] = (struct term){.target = PC, .base = ARM64_LR};
    else
        return false;
    if (!is_stack_slot(fp))
        return true;
    add_save(rule, is_arm64 ? ARM64_FP : X86_FP, fp.offset, cfa);
    // On x86 any function may save rbp first, so there a pair shows nothing.
    if (is_arm64 && address.is_load && fp.offset + 8 == address.offset) {
        rule->flags |= RULE_HAS_RECORD;
        rule->record_offset = (int32_t)(fp.offset - cfa);
    }
    return true;
}

// A jump that cannot be followed may be a tail call. The guess that has popped the most is the
// best.
static void guess(struct search *search, const struct path *path) {
    struct rule rule;
    if (!leave(search, path, &rule))
        return;
    if (search->rule.kind == RULE_TERMS && rule.cfa.offset <= search->rule.cfa.offset)
        return;
    search->rule = rule;
    search->rule.flags |= RULE_IS_GUESS;
}

// Popping the record that the frame pointer points to decides the rule, whatever the function then
// does about its arguments. Returns whether this effect does.
static bool pops_record(struct search *search, const struct path *path, struct effect effect) {
    struct value record = path->registers[FRAME_POINTER];
    if (effect.kind != LOADS || effect.reg != FRAME_POINTER)
        return false;
    if (!is_same(address_in(path, effect), record))
        return false;
    if (record.origin == FRAME_POINTER && !record.offset) {
        search->rule = (struct rule){.kind = RULE_FRAME_POINTER};
        return true;
    }
    struct path popped = *path;
    apply(&popped, effect);
    popped.registers[STACK_POINTER] = (struct value){record.origin, false, record.offset + 8};
    return !search->code->is_arm64 && leave(search, &popped, &search->rule);
}

static void put_off(struct paths *paths, const struct path *path, uint64_t at) {
    if (paths->count == MAX_PATHS)
        return;
    paths->items[paths->count] = *path;
    paths->items[paths->count++].at = at;
}

static bool visit(struct search *search, uint64_t at) {
    uint8_t *byte = &search->visited[at % VISITED_BITS / 8];
    uint8_t bit = (uint8_t)(1 << at % 8);
    bool is_new = !(*byte & bit);
    *byte |= bit;
    return is_new && at < search->code->size && ++search->instructions <= MAX_INSTRUCTIONS;
}

static void note_call(struct path *path) {
    struct value sp = path->registers[STACK_POINTER];
    if (is_stack_address(sp) && sp.offset > path->call_offset)
        path->call_offset = sp.offset;
    path->registers[LINK_REGISTER] = unknown;
}

// Returns whether the path has decided the rule.
static bool follow(struct search *search, struct path path) {
    const struct code *code = search->code;
    while (visit(search, path.at)) {
        struct instruction instruction = (code->is_arm64 ? decode_arm64 : decode_x86)(
            code->bytes + path.at, code->size - path.at);
        for (unsigned i = 0; i < instruction.effect_count; i++) {
            if (pops_record(search, &path, instruction.effects[i]))
                return true;
            apply(&path, instruction.effects[i]);
        }
        uint64_t target = path.at + (uint64_t)instruction.distance;
        uint64_t next = path.at + instruction.size;
        if (next == code->function_end)
            next = code->size;
        struct rule rule;
        switch (instruction.flow) {
        case FLOW_STOPS:
            return false;
        case FLOW_GOES_ON:
            path.at = next;
            break;
        case FLOW_BRANCHES:
            put_off(&search->now, &path, target);
            path.at = next;
            break;
        case FLOW_CALLS:
            note_call(&path);
            put_off(&search->after_calls, &path, next);
            return false;
        case FLOW_JUMPS:
            if (target >= code->size)
                guess(search, &path);
            path.at = target;
            break;
        case FLOW_JUMPS_INDIRECTLY:
            guess(search, &path);
            return false;
        case FLOW_RETURNS:
            if (!leave(search, &path, &rule))
                return false;
            search->rule = rule;
            return true;
        }
    }
    return false;
}

struct rule look_ahead(const struct code *code, uint64_t offset, bool is_return) {
    struct search search = {.code = code, .rule.kind = RULE_UNPROVEN};
    struct path first = {.call_offset = NO_CALL};
    for (enum frame_register reg = 0; reg < OTHER_REGISTER; reg++) {
        first.registers[reg].origin = reg;
        first.saves[reg].address = unknown;
    }
    if (is_return)
        note_call(&first);
    if (!is_return || offset != code->function_end)
        put_off(&search.now, &first, offset);
    while (search.now.count && !follow(&search, search.now.items[--search.now.count])) {
        if (search.now.count)
            continue;
        search.now = search.after_calls;
        search.after_calls.count = 0;
    }
    return search.rule;
}

size_t pm_generated_rules(int fd, const uint64_t *sites, size_t count, uint8_t *to) {
    uint8_t bytes[PM_CODE_BEFORE + PM_CODE_AFTER];
    size_t size = 0;
    for (size_t i = 0; i < count; i++) {
        bool is_return = sites[i] & 1;
        uint64_t pc = (sites[i] >> 1) + is_return;
        uint64_t start = pc > PM_CODE_BEFORE ? pc - PM_CODE_BEFORE : 0;
        ssize_t got = pread(fd, bytes, sizeof bytes, (off_t)start);
        struct code code = {bytes, got > 0 ? (uint64_t)got : 0, 0, host_machine().lr != 0};
        struct rule rule = look_ahead(&code, pc - start, is_return);
        memcpy(to + size, &rule, rule_size(&rule));
        size += rule_size(&rule);
    }
    return size;
}
