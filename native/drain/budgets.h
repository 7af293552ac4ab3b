// Holds each process to a budget of changes to its map. All zeros is a set with no debts.
//
// A process over its budget loses the changes that touch no code. If those that are left are too
// many as well, it loses them too, and the code that they touch is given up as unmapped. So the
// tracker never holds code that may have been replaced unseen.
#pragma once

#include "drain/output.h"
#include "unwind/code_maps.h"

#define ACCOUNTS 4096
#define BACKLOG_BINS 64

enum budget_rule { PLAIN_RULE, OTHER_RULE, BACKLOG_RULE, CODE_RULE, RULES };

struct account {
    uint32_t pid;
    enum pm_shedding shedding;
    uint64_t charged_ns, told_ns;
    uint64_t debts_ns[RULES];  // the time in which each would be paid off
};

struct budgets {
    struct account accounts[ACCOUNTS];
    uint32_t shed_count;  // of accounts that are shedding
    uint64_t left_out;    // events

    // The work that the tracker has been given lately, by the time of the events.
    struct bin {
        uint64_t number, work;
    } bins[BACKLOG_BINS];
    uint64_t tracked_ns;  // the owner sets this
    bool is_tracker_busy, is_tracker_behind;
};

// Charges a map event to its process, and returns whether it is to be kept.
bool budgets_admit(struct budgets *budgets, const struct pm_entry *entry, struct code_maps *maps,
                   struct output *output);
// Ends the shedding of processes that have calmed down, and measures the tracker's backlog.
void budgets_review(struct budgets *budgets, uint64_t time_ns, struct output *output);
