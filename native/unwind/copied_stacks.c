// Unwinds copies of stacks that come from no ring, as those in a perf.data do.
#include "unwind/rule_cache.h"
#include "unwind/walk.h"

struct pm_copied_stacks {
    struct machine machine;
    struct rule_cache cache;
    struct buffer callers;
    // Of the stack that is being walked.
    struct pm_code *code;
    size_t code_count;
};

struct pm_copied_stacks *pm_copied_stacks_new(bool is_arm64) {
    struct pm_copied_stacks *stacks = calloc(1, sizeof *stacks);
    // Pointer authentication's codes lie above the 48 bits that a process has unless it asks.
    if (stacks && is_arm64)
        stacks->machine = (struct machine){ARM64_SP, ARM64_FP, ARM64_LR, (1ull << 48) - 1};
    else if (stacks)
        stacks->machine = (struct machine){X86_SP, X86_FP, 0, UINT64_MAX};
    return stacks;
}

void pm_copied_stacks_free(struct pm_copied_stacks *stacks) {
    rule_cache_deinit(&stacks->cache);
    buffer_deinit(&stacks->callers);
    free(stacks);
}

static int compare_with_code(const void *address, const void *item) {
    uint64_t sought = *(const uint64_t *)address;
    const struct pm_code *code = item;
    return (sought >= code->end) - (sought < code->start);
}

static struct pm_code *code_holding(const struct pm_copied_stacks *stacks, uint64_t address) {
    return bsearch(&address, stacks->code, stacks->code_count, sizeof *stacks->code,
                   compare_with_code);
}

static bool is_code(void *context, uint64_t address) {
    return code_holding(context, address);
}

static const struct rule *find_rule(void *context, uint64_t pc, bool is_return) {
    static const struct rule no_frame = {.kind = RULE_NO_FRAME};
    struct pm_copied_stacks *stacks = context;
    struct pm_code *code = code_holding(stacks, pc - is_return);
    return code ? rule_cache_find(&stacks->cache, code, pc, is_return) : &no_frame;
}

const void *pm_copied_stacks_walk(struct pm_copied_stacks *stacks, struct pm_code *code,
                                  size_t code_count, const uint64_t *registers,
                                  const uint8_t *stack, size_t stack_size, bool is_cut,
                                  size_t *size) {
    stacks->code = code;
    stacks->code_count = code_count;
    struct user_state state = {
        .stack = stack, .stack_size = stack_size, .is_cut = is_cut, .is_present = true};
    memcpy(state.registers, registers, sizeof state.registers);
    // It has no `read`: the process has gone, and its generated code with it.
    struct guide guide = {
        .find = find_rule, .is_code = is_code, .context = stacks, .machine = stacks->machine};
    buffer_clear(&stacks->callers);
    int ending = walk(&guide, &state, &stacks->callers);
    buffer_add_u64(&stacks->callers, (uint64_t)ending);
    *size = ending && !stacks->callers.failed ? stacks->callers.size : 0;
    if (ending)
        rule_cache_make_room(&stacks->cache);
    return stacks->callers.bytes;
}

size_t pm_copied_stacks_take_requests(struct pm_copied_stacks *stacks, struct pm_rule_request *to,
                                      size_t room) {
    return rule_cache_take_requests(&stacks->cache, to, room);
}

void pm_copied_stacks_tell_rules(struct pm_copied_stacks *stacks,
                                 const struct pm_rule_request *requests, size_t count,
                                 const uint8_t *rules, size_t size) {
    rule_cache_tell_rules(&stacks->cache, requests, count, rules, size);
}
