// SPDX-License-Identifier: Apache-2.0 OR GPL-2.0-only
//
// Decides which changes to a map, and which handled faults, are worth a stack.
//
// Each stack adds to a debt, which time pays off. A call gets one while the debt is under its
// limit. Large mappings, code, and places that seldom call have higher limits, so they go on
// getting stacks when a process's churn has used up the rest.
#pragma once

#include "calls.h"

#define SECOND 1000000000ull
#define ACCOUNTS 8192
#define SITES 16384

#define PRICE_NS (SECOND / PM_STACKS_A_SECOND)
#define LIMIT_NS (2 * SECOND)
#define LARGE_BYTES (1 << 20)
// A site is rare while it has made under a thousand calls more than a hundred a second.
#define SITE_PRICE_NS (SECOND / 100)
#define SITE_LIMIT_NS (10 * SECOND)
// Processes with a small debt have twice the limit in the machine's account.
#define MACHINE_PRICE_NS (SECOND / PM_ALL_STACKS_A_SECOND)
#define MACHINE_LIMIT_NS SECOND
#define SMALL_DEBT_NS (SECOND / 10)
// Some runtimes fault all the time, and few of those stacks are ever wanted.
#define FAULT_PRICE_NS (SECOND / 20)
#define FAULT_LIMIT_NS SECOND

enum { PROT_READ = 1, PROT_EXEC = 4 };

// The dynamic loader's calls before `main` would double what a launch costs, and say nothing.
enum stage { RUNNING, LOADING, RELOCATING };

// Two processes may share one, and then its debts too. The stage is only that of `tgid`.
struct account {
    u32 tgid, stage;
    u64 paid_ns, faults_paid_ns;  // when each debt will have been paid off
};

struct site {
    u64 paid_ns;
    u64 refused_tick;
};

BPF_ARRAY(accounts, struct account, ACCOUNTS);
BPF_ARRAY(sites, struct site, SITES);
BPF_ARRAY(machine_paid, u64, 1);

static struct account *account_of(u32 tgid) {
    u32 slot = tgid % ACCOUNTS;
    return accounts.lookup(&slot);
}

static void set_stage(u64 task, enum stage stage) {
    u32 tgid = half(task + AT_task_struct_tgid);
    struct account *account = account_of(tgid);
    if (account) {
        account->tgid = tgid;
        account->stage = stage;
    }
}

static struct site *site_of(u64 hash) {
    u32 slot = hash % SITES;
    return sites.lookup(&slot);
}

// Counts a call from a site. Returns 1 if the site is rare, or else 0.
INLINE u64 is_rare(struct site *site, u64 now) {
    u64 debt = debt_of(site->paid_ns, now);
    site->paid_ns = now + debt + SITE_PRICE_NS * is_less(debt, 2 * SITE_LIMIT_NS);
    return is_less(debt, SITE_LIMIT_NS);
}

// A time that is far cheaper to read than the clock, where the kernel is new enough.
INLINE u64 tick(void) {
#if UNDER_LOCK
    return bpf_jiffies64();
#else
    return bpf_ktime_get_ns() >> 22;
#endif
}

// Charges a stack to a process's debt and to the machine's. Returns whether both could afford it.
static int charge(u64 *paid_ns, u64 price_ns, u64 limit_ns, u64 now) {
    u32 first = 0;
    u64 debt = debt_of(*paid_ns, now);
    if (debt >= limit_ns)
        return 0;
    u64 *machine_paid_ns = machine_paid.lookup(&first);
    if (!machine_paid_ns)
        return 0;
    u64 machine_debt = debt_of(*machine_paid_ns, now);
    if (machine_debt >= MACHINE_LIMIT_NS * (1 + is_less(debt, SMALL_DEBT_NS)))
        return 0;
    *paid_ns = now + debt + price_ns;
    *machine_paid_ns = now + machine_debt + MACHINE_PRICE_NS;
    return 1;
}

// Roughly the logarithm of a size.
INLINE u64 class_of(u64 size) {
    u64 class = 0;
#pragma unroll
    for (int bits = 12; bits <= 30; bits += 2)
        class += is_less(1ull << bits, size);
    return class;
}

// Decides on a call of this size. Its site is told by the depth of the stack, which is cheap.
static int can_afford_call(struct account *account, u32 tgid, u32 name, u64 size, u64 prot,
                           u64 sp) {
    struct site *site = site_of(mix(mix(MIXER, sp), (u64)tgid << 16 | class_of(size) << 8 | name));
    if (!site || site->refused_tick == tick())  // as nearly every call of a storm is
        return 0;
    u64 now = bpf_ktime_get_ns();
    u64 is_notable = is_less(LARGE_BYTES - 1, size) | is_less(0, prot & PROT_EXEC);
    u64 limit_ns = LIMIT_NS * (1 + is_notable + 2 * is_rare(site, now));
    if (charge(&account->paid_ns, PRICE_NS, limit_ns, now))
        return 1;
    site->refused_tick = tick();
    return 0;
}

static int can_afford_fault(u32 tgid, u64 pc, u64 now) {
    struct account *account = account_of(tgid);
    struct site *site = site_of(mix(mix(MIXER, pc), tgid));
    if (!account || !site)
        return 0;
    u64 limit_ns = FAULT_LIMIT_NS * (1 + 100 * is_rare(site, now));
    return charge(&account->faults_paid_ns, FAULT_PRICE_NS, limit_ns, now);
}

// Follows a process that is starting. Returns whether this call is still the loader's.
//
// Having mapped the libraries, it sets up the first thread, makes what it has relocated read-only,
// and unmaps its cache.
static int is_loaders(struct account *account, u64 task, u64 pc, u32 name, u64 prot) {
    u64 mm = mm_of(task);
    u64 code = word(mm + AT_mm_struct_start_code);
    if (pc - code >= word(mm + AT_mm_struct_end_code) - code) {
        if (!word(task + AT_task_struct_clear_child_tid))
            return 1;
        int was_relocating = account->stage == RELOCATING;
        account->stage = RELOCATING;
        if (name == PM_CALL_MPROTECT && prot == PROT_READ)
            return 1;
        account->stage = RUNNING;
        return name == PM_CALL_MUNMAP && was_relocating;
    }
    account->stage = RUNNING;
    return 0;
}
