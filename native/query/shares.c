// Adds up a tree of stacks, for a report.
#include <errno.h>

#include "base/buffer.h"
#include "query/api.h"

struct branch {
    struct pm_sum under;
    uint32_t first_child, next_sibling;
};

static void add(struct pm_sum *to, struct pm_sum more) {
    to->count += more.count;
    to->period += more.period;
}

void pm_sum_by_node(const struct pm_total *totals, size_t count, const bool *takes_thread,
                    struct pm_sum *sums) {
    for (const struct pm_total *total = totals; total < totals + count; total++)
        if (takes_thread[total->thread])
            add(&sums[total->node - 1], (struct pm_sum){total->count, total->period});
}

int pm_shares(const struct pm_node *nodes, uint32_t count, const struct pm_sum *sums,
              const uint32_t *rows, struct pm_share *shares, uint32_t row_count) {
    struct branch *tree = calloc(count + 1ull, sizeof *tree);
    // By row: its outermost node on the way from the root to the present one.
    uint32_t *outermost = calloc(row_count + 1ull, sizeof *outermost);
    int outcome = tree && outermost ? 0 : -ENOMEM;
    for (uint32_t node = outcome ? 0 : count; node; node--) {
        struct branch *parent = &tree[nodes[node - 1].parent];
        add(&tree[node].under, sums[node - 1]);
        add(&parent->under, tree[node].under);
        tree[node].next_sibling = parent->first_child;
        parent->first_child = node;
    }
    for (uint32_t node = outcome ? 0 : tree[0].first_child, next; node; node = next) {
        uint32_t row = rows[node - 1];
        if (row < row_count)
            add(&shares[row].self, sums[node - 1]);
        if (row < row_count && !outermost[row]) {
            outermost[row] = node;
            add(&shares[row].total, tree[node].under);
        }
        for (next = tree[node].first_child; node && !next; node = nodes[node - 1].parent) {
            if (rows[node - 1] < row_count && outermost[rows[node - 1]] == node)
                outermost[rows[node - 1]] = 0;
            next = tree[node].next_sibling;
        }
    }
    free(tree);
    free(outermost);
    return outcome;
}
