// Which map events the drain keeps of a process that makes too many. Usage: budgets_test CASE
#include "drain/budgets.h"

#include <assert.h>
#include <sys/mman.h>

#include "base/clock.h"
#include "cases.h"

enum { FLOODER = 7, BYSTANDER = FLOODER + ACCOUNTS };
enum { TEXT = 0x10000, JIT = 0x20000, DATA = 0x900000, PAGE = 0x1000 };

static struct budgets budgets;
static struct code_maps maps;
static struct output output;
static uint64_t time_ns = 1000 * MS;

static bool offer(struct pm_entry entry, uint64_t after_ns) {
    entry.tid = entry.pid;
    entry.time_ns = time_ns += after_ns;
    bool is_kept = budgets_admit(&budgets, &entry, &maps, &output);
    if (is_kept)
        code_maps_take_event(&maps, &entry, "", 0);
    return is_kept;
}

static struct pm_entry change(uint32_t pid, uint16_t kind, uint16_t flags, uint64_t start) {
    return (struct pm_entry){kind, flags, pid, .values = {start, start + PAGE}};
}

static struct pm_entry move(uint32_t pid, uint64_t from) {
    return (struct pm_entry){PM_MOVED, 0, pid, .values = {from, PAGE, DATA, PAGE}};
}

static void launch(uint32_t pid) {
    assert(offer((struct pm_entry){.kind = PM_EXEC, .pid = pid}, 1));
    assert(offer(change(pid, PM_MMAP, PROT_EXEC, TEXT), 1));
    assert(offer(change(pid, PM_MMAP, PROT_EXEC, JIT), 1));
}

// Returns how many were kept before the first that was not.
static uint64_t flood(struct pm_entry entry, uint64_t interval_ns, uint64_t max) {
    uint64_t kept = 0;
    while (kept < max && offer(entry, interval_ns))
        kept++;
    return kept;
}

static const struct pm_entry *told(size_t from_the_end) {
    const struct buffer *entries = &output.journal.entries;
    assert(entries->size > from_the_end * sizeof(struct pm_entry));
    return (const struct pm_entry *)(entries->bytes + entries->size) - 1 - from_the_end;
}

static bool is_told(const struct pm_entry *entry, enum pm_shedding shedding) {
    return entry->kind == PM_BUDGET && entry->pid == FLOODER && entry->flags == shedding;
}

static void review(uint64_t after_ns) {
    budgets.tracked_ns = time_ns += after_ns;
    budgets_review(&budgets, time_ns, &output);
}

static void the_stated_rate_is_kept_for_ever(void) {
    assert(flood(move(FLOODER, DATA), 1000 * MS / PM_BUDGET_RATE, 500000) == 500000);
    assert(!budgets.left_out && !output.journal.entries.size);
}

static void each_kind_of_change_has_its_stated_reserve(void) {
    assert(flood(move(FLOODER, DATA), 0, UINT64_MAX) == PM_OTHER_RESERVE);
    uint64_t kept = flood(change(BYSTANDER, PM_MMAP, 0, DATA), 0, UINT64_MAX);
    assert(kept == PM_PLAIN_RESERVE - 2 && budgets.left_out == 2);
}

static void a_flood_costs_only_its_own_changes_to_data(void) {
    flood(move(FLOODER, DATA), 0, UINT64_MAX);
    assert(is_told(told(0), PM_SHED_DATA));
    assert(!offer(change(FLOODER, PM_MMAP, PROT_WRITE, DATA), 1));
    assert(offer(change(FLOODER, PM_MMAP, PROT_WRITE, JIT), 1) && offer(move(FLOODER, JIT), 1));
    assert(offer(change(FLOODER, PM_UNMAPPED, PM_CALL_MUNMAP, TEXT), 1));
    assert(offer(change(FLOODER, PM_MMAP, PROT_EXEC, TEXT), 1));
    assert(offer(move(BYSTANDER, DATA + PAGE), 1) && budgets.left_out == 2);
}

static void shedding_ends_with_calm_and_is_told_again_until_then(void) {
    flood(move(FLOODER, DATA), 0, UINT64_MAX);
    for (int tenths = 0; tenths < 10; tenths++) {
        for (int i = 0; i < PM_BUDGET_RATE / 5; i++)
            assert(!offer(move(FLOODER, DATA), 500 * MS / PM_BUDGET_RATE));
        review(0);
    }
    assert(is_told(told(0), PM_SHED_DATA) && is_told(told(1), PM_SHED_DATA));
    review(300 * MS);
    assert(is_told(told(0), PM_SHED_NOTHING) && offer(move(FLOODER, DATA), 1));
    assert(!budgets.shed_count);
}

static void a_new_program_has_a_new_budget(void) {
    flood(move(FLOODER, DATA), 0, UINT64_MAX);
    launch(FLOODER);
    assert(offer(move(FLOODER, DATA), 1) && !budgets.shed_count);
}

static void a_flood_of_code_gives_up_only_the_code_that_it_touches(void) {
    flood(move(FLOODER, DATA), 0, UINT64_MAX);
    assert(flood(change(FLOODER, PM_MMAP, PROT_EXEC, JIT), 0, UINT64_MAX) == PM_OTHER_RESERVE);
    assert(is_told(told(1), PM_SHED_ALL) && told(0)->kind == PM_UNMAPPED);
    assert(told(0)->values[PM_START] == JIT && told(0)->values[PM_END] == JIT + PAGE);
    const struct code_map *map = code_maps_so_far(&maps, FLOODER);
    assert(code_at(map, TEXT) && !code_at(map, JIT));
    assert(!offer(change(FLOODER, PM_MMAP, PROT_EXEC, TEXT), 1));
    assert(told(0)->kind == PM_UNMAPPED && told(0)->values[PM_START] == TEXT);
}

static void budgets_are_smaller_while_the_tracker_is_behind(void) {
    assert(flood(change(FLOODER, PM_MMAP, 0, DATA), 1000, 1000000) == 1000000);
    budgets_review(&budgets, time_ns, &output);
    assert(flood(change(FLOODER, PM_MMAP, 0, DATA), 1000, 10) < 10);
    assert(flood(move(BYSTANDER, DATA), MS, 10000) == 10000);
    review(MS);
    assert(is_told(told(0), PM_SHED_NOTHING));
}

static void a_busy_tracker_costs_only_those_above_the_stated_rate(void) {
    assert(flood(change(FLOODER, PM_MMAP, 0, DATA), 2000, 400000) == 400000);
    budgets_review(&budgets, time_ns, &output);
    assert(flood(move(BYSTANDER, DATA), 1000 * MS / PM_BUDGET_RATE, 20000) == 20000);
    assert(flood(move(FLOODER, DATA), 0, UINT64_MAX) == PM_OTHER_RESERVE / 10);
}

static void tear_down(void) {
    code_maps_deinit(&maps);
    output_deinit(&output);
}

MAIN((launch(FLOODER), launch(BYSTANDER)), tear_down(), CASE(the_stated_rate_is_kept_for_ever),
     CASE(each_kind_of_change_has_its_stated_reserve),
     CASE(a_flood_costs_only_its_own_changes_to_data),
     CASE(shedding_ends_with_calm_and_is_told_again_until_then),
     CASE(a_new_program_has_a_new_budget),
     CASE(a_flood_of_code_gives_up_only_the_code_that_it_touches),
     CASE(a_busy_tracker_costs_only_those_above_the_stated_rate),
     CASE(budgets_are_smaller_while_the_tracker_is_behind))
