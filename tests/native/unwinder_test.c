// The unwinder's maps, cache and queue, on made-up processes. Built with ASan and UBSan.
// Usage: unwinder_test CASE
#include <assert.h>
#include <stdio.h>
#include <sys/mman.h>

#include "cases.h"
#include "unwind/unwinder.h"

#define PAGES 64
#define PIDS 6
#define CODE 0x100000
#define SP 0x7000000

static struct unwinder unwinder;
static uint64_t now;

static void happen(uint16_t kind, uint16_t flags, uint32_t pid, uint64_t a, uint64_t b, uint64_t c,
                   uint64_t d) {
    struct pm_entry entry = {
        .kind = kind, .flags = flags, .pid = pid, .time_ns = ++now, .values = {a, b, c, d}};
    code_maps_take_event(&unwinder.maps, &entry, "", 0);
}

struct model {
    struct {
        uint64_t inode, offset;
    } pages[PAGES];
};

static void expect(const struct code_map *map, const struct model *model) {
    for (uint64_t page = 0; page < PAGES; page++) {
        const struct pm_code *code = code_at(map, page);
        assert((code ? code->inode : 0) == model->pages[page].inode);
        assert(!code || code->offset + page - code->start == model->pages[page].offset);
    }
}

static void maps_follow_the_events_and_a_held_one_never_changes(void) {
    struct model models[PIDS + 1] = {0};
    struct model then = {0};
    struct code_map *held = NULL;
    for (uint32_t pid = 1; pid <= PIDS; pid++)
        happen(PM_EXEC, 0, pid, 0, 0, 0, 0);
    for (int turn = 0; turn < 50000; turn++) {
        uint32_t pid = 1 + (uint32_t)below(PIDS);
        uint32_t parent = 1 + pid % PIDS;
        uint64_t size = 1 + below(12);
        uint64_t from = below(PAGES - size);
        uint64_t to = below(PAGES - size);
        uint64_t kind = below(40);
        struct model *model = &models[pid];
        struct model before = *model;
        if (kind < 20) {
            happen(PM_MMAP, PROT_EXEC, pid, from, from + size, to, kind + 1);
            for (uint64_t i = 0; i < size; i++) {
                model->pages[from + i].inode = kind + 1;
                model->pages[from + i].offset = to + i;
            }
        } else if (kind < 37) {
            happen(kind < 28 ? PM_UNMAPPED : PM_MOVED, 0, pid, from, kind < 28 ? from + size : size,
                   to, size);
            memset(&model->pages[from], 0, size * sizeof *model->pages);
            if (kind >= 28)
                memcpy(&model->pages[to], &before.pages[from], size * sizeof *model->pages);
        } else {
            happen(kind == 37 ? PM_EXEC : PM_FORK, 0, pid, parent, 0, 0, 0);
            *model = kind == 37 ? (struct model){0} : models[parent];
        }
        struct code_map *map = code_maps_find(&unwinder.maps, pid);
        expect(map, model);
        expect(held, &then);
        if (below(10))
            continue;
        code_map_release(held);
        (held = map)->holders++;
        then = *model;
    }
    code_map_release(held);
}

static void a_map_from_the_tracker_replaces_only_what_is_older_than_it(void) {
    struct code_maps *maps = &unwinder.maps;
    uint32_t pids[2];
    happen(PM_MMAP, PROT_EXEC, 5, 10, 20, 0, 1);
    assert(!code_maps_find(maps, 5) && !code_maps_find(maps, 5));
    assert(code_maps_take_unknown_pids(maps, pids, 2) == 1 && pids[0] == 5);
    uint64_t then = ++now;
    happen(PM_MMAP, PROT_EXEC, 5, 30, 40, 0, 2);
    code_maps_lay(maps, 5, then, &(struct pm_code){.start = 15, .end = 50, .inode = 3}, 1, true);
    const struct code_map *map = code_maps_find(maps, 5);
    assert(!code_at(map, 10) && code_at(map, 15)->inode == 3 && code_at(map, 30)->inode == 2);

    maps->lossy_until_ns = ++now;
    assert(!code_maps_find(maps, 5));
    code_maps_lay(maps, 5, then, NULL, 0, true);
    assert(!code_maps_find(maps, 5));
    then = ++now;
    happen(PM_EXEC, 0, 5, 0, 0, 0, 0);
    code_maps_lay(maps, 5, then, &(struct pm_code){.start = 15, .end = 50, .inode = 3}, 1, true);
    code_maps_forget(maps, 5, then);
    assert((map = code_maps_find(maps, 5)) && !code_at(map, 15));

    for (uint64_t i = 0; i <= PM_MAX_CODE; i++)
        happen(PM_MMAP, PROT_EXEC, 5, 2 * i, 2 * i + 1, 0, 1);
    assert(!code_maps_find(maps, 5));
}

static uint64_t taken, given;

static void collect(uint64_t overdue_ns) {
    for (const struct pm_sample *sample; (sample = unwinder_next(&unwinder, overdue_ns));)
        assert(sample->period == ++given);
}

static void sample_at(uint64_t pc, const uint64_t *stack, size_t size) {
    static const uint64_t chain[] = {CODE + 1, CODE + 2, CODE + 3};
    struct pm_sample sample = {
        .time_ns = ++now, .period = ++taken, .pid = 1, .callers = chain, .depth = 3};
    struct user_state state = {
        .stack = (const uint8_t *)stack, .stack_size = size, .is_present = true};
    state.is_chain_only = size && !below(10);
    for (int i = 0; i < PC; i++)
        state.registers[i] = SP + 8 * below(40);
    state.registers[unwinder.machine.sp] = SP;
    state.registers[PC] = pc;
    if (unwinder_take(&unwinder, &sample, &state, NULL))
        assert(sample.period == ++given);
    collect(0);
}

static void answer(void (*make)(struct rule *)) {
    for (struct pm_rule_request q;;) {
        while (unwinder_retry(&unwinder))
            continue;
        if (!rule_cache_take_requests(&unwinder.cache, &q, 1))
            break;
        struct rule rule = {.kind = RULE_OUTERMOST};
        if (make)
            make(&rule);
        if (q.binary == PM_UNSOUGHT)
            rule_cache_tell_binary(&unwinder.cache, &q, PM_FIRST_BINARY);
        else
            rule_cache_tell_rules(&unwinder.cache, &q, 1, (uint8_t *)&rule,
                                  sizeof rule - (make ? below(9) : 0));
    }
    collect(0);
}

static void start_program(void) {
    happen(PM_EXEC, 0, 1, 0, 0, 0, 0);
    happen(PM_MMAP, PROT_EXEC, 1, CODE, 2 * CODE, 0, 7);
    happen(PM_MMAP, PROT_EXEC, 1, CODE - 64, CODE, 0, 0);
}

static struct term any_term(void) {
    return (struct term){below(2) ? PC : below(35), below(2) ? CFA : below(35), below(4), 0,
                         8 * (int32_t)below(12) - 40};
}

static void any_rule(struct rule *rule) {
    *rule = (struct rule){below(2) ? RULE_TERMS : below(9),
                          below(64),
                          below(20),
                          below(99),
                          below(2) * 8,
                          any_term(),
                          {{0}}};
    if (below(2)) {
        rule->count %= 3;
        rule->cfa = (struct term){.base = unwinder.machine.sp, .offset = 8 * below(4)};
    }
    for (int i = 0; i < MAX_SAVES; i++)
        rule->saves[i] = any_term();
    if (!below(20))
        ((uint8_t *)rule)[below(sizeof *rule)] = below(256);
}

static void any_rules_on_any_stack_harm_nothing_and_keep_the_order(void) {
    start_program();
    for (int turn = 0; turn < 60000; turn++) {
        if (turn == 30000)
            unwinder.machine = (struct machine){ARM64_SP, ARM64_FP, ARM64_LR, (1ull << 48) - 1};
        size_t count = below(40);
        uint64_t *stack = malloc(8 * count + 1);
        for (size_t i = 0; i < count; i++)
            stack[i] = below(3) ? CODE - 70 + below(500) : SP + 8 * below(50);
        sample_at(CODE - 70 + below(500), stack, 8 * count + below(2));
        free(stack);
        if (!below(20))
            answer(any_rule);
        if (!below(50))
            collect(now - 5);
        if (!below(300))
            rule_cache_deinit(&unwinder.cache);
    }
    collect(UINT64_MAX);
    const struct pm_stack_counts *counts = &unwinder.counts;
    assert(given == taken && counts->complete + counts->truncated + counts->fallback == taken);
    assert(counts->complete && counts->truncated && counts->fallback);
    assert(!unwinder.waiting && !unwinder.waiting_bytes);
}

static void the_cache_and_the_queue_keep_to_their_caps(void) {
    static const uint64_t stack[4096];
    start_program();
    for (uint64_t i = 0; i < 2 * PM_MAX_RULES + 99; i++) {
        sample_at(CODE + i, stack, 0);
        answer(NULL);
        assert(unwinder.cache.requests.count <= PM_MAX_RULES + 1);
    }
    assert(unwinder.counts.complete == taken);
    for (uint64_t i = 0; i < 2 * PM_MAX_WAITING_BYTES / sizeof stack; i++) {
        sample_at(2 * CODE - 1, stack, sizeof stack);
        assert(unwinder.waiting_bytes <= PM_MAX_WAITING_BYTES);
    }
    assert(unwinder.counts.fallback >= unwinder.waiting && unwinder.waiting > 900);
    answer(NULL);
    assert(given == taken);
}

MAIN(unwinder_start(&unwinder), unwinder_deinit(&unwinder),
     CASE(maps_follow_the_events_and_a_held_one_never_changes),
     CASE(a_map_from_the_tracker_replaces_only_what_is_older_than_it),
     CASE(any_rules_on_any_stack_harm_nothing_and_keep_the_order),
     CASE(the_cache_and_the_queue_keep_to_their_caps))
