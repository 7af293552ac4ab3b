#include "drain/budgets.h"

#include <sys/mman.h>

#include "base/clock.h"

#define WAYS 8  // a pid's account is among this many in a row
// Shedding ends once this much of the debt has been paid off, so that it does not flicker.
#define CALM_NS (250 * MS)
// The tracker is told again this often, in case the journal has lost a block.
#define REMINDER_NS (1000 * MS)

#define BIN_NS (100 * MS)
// The tracker plays most plain changes in C. It does about 400,000 of work in a second.
#define PLAIN_WORK 1
#define OTHER_WORK 4
#define BUSY_BACKLOG 200000
#define BEHIND_BACKLOG 800000
#define BUSY_RESERVE (PM_OTHER_RESERVE / 10)

// A rule allows a steady number of changes a second, and beyond that a reserve.
static const struct {
    uint64_t per_second, reserve;
} rules[RULES] = {
    [PLAIN_RULE] = {PM_BUDGET_RATE, PM_PLAIN_RESERVE},
    [OTHER_RULE] = {PM_BUDGET_RATE, PM_OTHER_RESERVE},
    [BACKLOG_RULE] = {PM_BUDGET_RATE / 10, 2000},  // it applies only while the tracker is behind
    [CODE_RULE] = {PM_BUDGET_RATE, PM_OTHER_RESERVE},
};

static uint64_t price_ns(enum budget_rule rule) {
    return 1000 * MS / rules[rule].per_second;
}

static uint64_t limit_ns(enum budget_rule rule) {
    return rules[rule].reserve * price_ns(rule);
}

// ---- Accounts ----

static void pay_off(struct account *account, uint64_t time_ns) {
    if (time_ns <= account->charged_ns)
        return;
    uint64_t elapsed_ns = time_ns - account->charged_ns;
    account->charged_ns = time_ns;
    for (int rule = 0; rule < RULES; rule++) {
        uint64_t *debt_ns = &account->debts_ns[rule];
        *debt_ns -= *debt_ns < elapsed_ns ? *debt_ns : elapsed_ns;
    }
}

// Returns whether the reserve is used up. The debt goes no higher, so calm is soon believed.
static bool charge(struct account *account, enum budget_rule rule, uint64_t changes) {
    uint64_t *debt_ns = &account->debts_ns[rule];
    *debt_ns += changes * price_ns(rule);
    if (*debt_ns <= limit_ns(rule))
        return false;
    *debt_ns = limit_ns(rule);
    return true;
}

static bool is_calm(const struct account *account, enum budget_rule rule) {
    return account->debts_ns[rule] + CALM_NS <= limit_ns(rule);
}

static bool is_deep_in_debt(const struct account *account) {
    return account->debts_ns[OTHER_RULE] > BUSY_RESERVE * price_ns(OTHER_RULE);
}

// Orders accounts by how much would be forgiven if they were closed.
static uint64_t importance(const struct account *account) {
    if (account->shedding)
        return UINT64_MAX;
    return account->charged_ns + account->debts_ns[PLAIN_RULE] + account->debts_ns[OTHER_RULE];
}

static struct account *row_of(struct budgets *budgets, uint32_t pid) {
    return &budgets->accounts[pid % (ACCOUNTS / WAYS) * WAYS];
}

static struct account *find_account(struct budgets *budgets, uint32_t pid) {
    struct account *row = row_of(budgets, pid);
    for (int i = 0; i < WAYS; i++)
        if (row[i].pid == pid)
            return &row[i];
    return NULL;
}

// Opens an account in the place of the least important. Returns NULL if all are shedding.
static struct account *open_account(struct budgets *budgets, uint32_t pid) {
    struct account *row = row_of(budgets, pid), *least = row;
    for (int i = 1; i < WAYS; i++)
        if (importance(&row[i]) < importance(least))
            least = &row[i];
    if (least->shedding)
        return NULL;
    *least = (struct account){.pid = pid};
    return least;
}

static void close_account(struct budgets *budgets, uint32_t pid) {
    struct account *account = find_account(budgets, pid);
    if (!account)
        return;
    budgets->shed_count -= account->shedding != PM_SHED_NOTHING;
    *account = (struct account){0};
}

static void set_shedding(struct budgets *budgets, struct account *account,
                         enum pm_shedding shedding, uint64_t time_ns, struct output *output) {
    budgets->shed_count -= account->shedding != PM_SHED_NOTHING;
    budgets->shed_count += shedding != PM_SHED_NOTHING;
    account->shedding = shedding;
    account->told_ns = time_ns;
    struct pm_entry entry = {
        .kind = PM_BUDGET,
        .flags = (uint16_t)shedding,
        .pid = account->pid,
        .tid = account->pid,
        .time_ns = time_ns,
    };
    output_add_entry(output, entry, NULL, 0);
}

// ---- Events ----

static bool is_a_change(const struct pm_entry *entry) {
    switch (entry->kind) {
    case PM_MMAP:
    case PM_UNMAPPED:
    case PM_MOVED:
    case PM_DETACHED:
    case PM_IMPLICIT_UNMAP:
    case PM_MAP_FIXED_BEGIN:
    case PM_ADVISED:
    case PM_SYSCALL_BEGIN:
    case PM_ATTACHING:
        return true;
    default:
        return false;
    }
}

static bool is_plain(const struct pm_entry *entry) {
    return entry->kind == PM_MMAP || (entry->kind == PM_UNMAPPED && entry->flags == PM_CALL_MUNMAP);
}

// Finds some code that a change touches.
static const struct pm_code *touched_code(const struct code_map *map,
                                          const struct pm_entry *entry) {
    struct address_range ranges[2];
    for (size_t i = ranges_changed_by(entry, ranges); i--;) {
        const struct pm_code *code = code_within(map, ranges[i].start, ranges[i].end);
        if (code)
            return code;
    }
    return NULL;
}

static bool bears_on_code(struct code_maps *maps, const struct pm_entry *entry) {
    // Advice decides which code a child has, and its effect cannot be read from /proc.
    if ((entry->kind == PM_MMAP && (entry->flags & PROT_EXEC)) || entry->kind == PM_ADVISED)
        return true;
    return touched_code(code_maps_so_far(maps, entry->pid), entry);
}

static void give_up_touched_code(struct code_maps *maps, const struct pm_entry *entry,
                                 struct output *output) {
    const struct pm_code *code;
    while ((code = touched_code(code_maps_so_far(maps, entry->pid), entry))) {
        struct pm_entry unmapped = {
            .kind = PM_UNMAPPED,
            .flags = PM_CALL_UNTOLD,
            .pid = entry->pid,
            .tid = entry->tid,
            .time_ns = entry->time_ns,
            .values = {[PM_START] = code->start, [PM_END] = code->end},
        };
        code_maps_take_event(maps, &unmapped, NULL, 0);
        output_add_entry(output, unmapped, NULL, 0);
    }
}

static bool is_kept(struct budgets *budgets, struct account *account, const struct pm_entry *entry,
                    struct code_maps *maps, struct output *output) {
    pay_off(account, entry->time_ns);
    bool is_over = charge(account, is_plain(entry) ? PLAIN_RULE : OTHER_RULE, 1);
    is_over |= budgets->is_tracker_busy && is_deep_in_debt(account);
    is_over |= charge(account, BACKLOG_RULE, 1) && budgets->is_tracker_behind;
    if (is_over && !account->shedding)
        set_shedding(budgets, account, PM_SHED_DATA, entry->time_ns, output);
    if (!account->shedding)
        return true;
    if (!bears_on_code(maps, entry))
        return false;

    bool is_code_over = charge(account, CODE_RULE, budgets->is_tracker_behind ? 10 : 1);
    // What a change touches can be told only where all of the code is known.
    bool sheds_all =
        (is_code_over || account->shedding == PM_SHED_ALL) && code_maps_find(maps, entry->pid);
    enum pm_shedding due = sheds_all ? PM_SHED_ALL : PM_SHED_DATA;
    if (due != account->shedding)
        set_shedding(budgets, account, due, entry->time_ns, output);
    if (!sheds_all)
        return true;
    give_up_touched_code(maps, entry, output);
    return false;
}

static void add_work(struct budgets *budgets, const struct pm_entry *entry) {
    uint64_t number = entry->time_ns / BIN_NS;
    struct bin *bin = &budgets->bins[number % BACKLOG_BINS];
    if (bin->number != number)
        *bin = (struct bin){.number = number};
    bin->work += is_plain(entry) ? PLAIN_WORK : OTHER_WORK;
}

bool budgets_admit(struct budgets *budgets, const struct pm_entry *entry, struct code_maps *maps,
                   struct output *output) {
    if (entry->kind == PM_EXEC || (entry->kind == PM_FORK && entry->pid == entry->tid)) {
        close_account(budgets, entry->pid);
    } else if (is_a_change(entry)) {
        struct account *account =
            find_account(budgets, entry->pid) ?: open_account(budgets, entry->pid);
        if (account && !is_kept(budgets, account, entry, maps, output)) {
            budgets->left_out++;
            return false;
        }
    }
    add_work(budgets, entry);
    return true;
}

// ---- As time passes ----

static uint64_t backlog(const struct budgets *budgets) {
    uint64_t work = 0;
    for (int i = 0; i < BACKLOG_BINS; i++)
        if (budgets->bins[i].number > budgets->tracked_ns / BIN_NS)
            work += budgets->bins[i].work;
    return work;
}

static enum pm_shedding due_shedding(const struct budgets *budgets, const struct account *account) {
    if (account->shedding == PM_SHED_ALL && !is_calm(account, CODE_RULE))
        return PM_SHED_ALL;
    bool is_within_budget = is_calm(account, PLAIN_RULE) && is_calm(account, OTHER_RULE) &&
                            (is_calm(account, BACKLOG_RULE) || !budgets->is_tracker_behind);
    is_within_budget &= !(budgets->is_tracker_busy && is_deep_in_debt(account));
    return is_within_budget ? PM_SHED_NOTHING : PM_SHED_DATA;
}

void budgets_review(struct budgets *budgets, uint64_t time_ns, struct output *output) {
    uint64_t work = backlog(budgets);
    budgets->is_tracker_busy = work > BUSY_BACKLOG;
    budgets->is_tracker_behind = work > BEHIND_BACKLOG;
    for (size_t i = 0; budgets->shed_count && i < ACCOUNTS; i++) {
        struct account *account = &budgets->accounts[i];
        if (!account->shedding)
            continue;
        pay_off(account, time_ns);
        enum pm_shedding due = due_shedding(budgets, account);
        if (due != account->shedding || account->told_ns + REMINDER_NS <= time_ns)
            set_shedding(budgets, account, due, time_ns, output);
    }
}
