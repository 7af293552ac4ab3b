// SPDX-License-Identifier: Apache-2.0 OR GPL-2.0-only
//
// Chooses the waits that get a stack, and their weights. The drain uses this too, without BPF.
//
// A part of a wait that reaches the threshold is recorded whole. A thread's shorter ones are laid
// end to end and cut into strata, each as long as the threshold and with one point at random in it.
// A wait that holds a point stands for that stratum. So no function is favoured, and a thread's
// total is right to within one stratum. Once the threshold has fallen far, the thread begins
// afresh.
//
// Each stack adds to the machine's debt, which time pays off. The threshold doubles with each
// quarter second of debt, and with the number of stacks that the process has had of late.
#pragma once

#include "../common/arithmetic.h"
#include "../common/records.h"
#include "../common/waits.h"

#define DEBT_BITS 28       // of nanoseconds, that raise the threshold by one level
#define HALF_LIFE_BITS 30  // of nanoseconds, for a process's count
#define COUNT_BITS 14
#define HIGHEST_LEVEL 16
#define MOST_DEBT_NS ((u64)(HIGHEST_LEVEL + COUNT_BITS) << DEBT_BITS)
// A wait this long is recorded whole at any threshold, if it is unlike the thread's others.
#define STALL_NS 50000000
#define REVIEW_NS 1000000000

static u32 random_number(void);  // whoever includes this defines it

struct wait_account {
    u64 half_lives, count;
};

// The count of a process's stacks, in which each is halved as it ages.
INLINE u64 count_of(const struct wait_account *account, u64 now) {
    u64 age = (now >> HALF_LIFE_BITS) - account->half_lives;
    return (account->count >> (age & 63)) * is_less(age, COUNT_BITS);
}

INLINE u64 threshold_of(u64 paid_ns, const struct wait_account *account, u64 now) {
    u64 level = debt_of(paid_ns, now) >> DEBT_BITS, count = count_of(account, now);
    UNROLLED
    for (int bit = 0; bit < COUNT_BITS; bit++)
        level += is_less(0, count >> bit);
    level = is_less(COUNT_BITS, level) * (level - COUNT_BITS);
    level -= is_less(HIGHEST_LEVEL, level) * (level - HIGHEST_LEVEL);
    return (u64)PM_LOWEST_THRESHOLD_NS << level;
}

INLINE void charge(u64 *paid_ns, u64 price_ns, struct wait_account *account, u64 now) {
    u64 debt = debt_of(*paid_ns, now);
    *paid_ns = now + debt + price_ns * is_less(debt, MOST_DEBT_NS);
    account->count = count_of(account, now) + 1;
    account->half_lives = now >> HALF_LIFE_BITS;
}

// Decides whether a part that has just ended is to be recorded whole.
INLINE int is_long(struct pm_waiter *waiter, u64 length_ns, u64 threshold_ns, u64 now) {
    if (length_ns >= threshold_ns)
        return 1;
    int is_recent = now - waiter->longest_at_ns < 8 * threshold_ns;
    if (length_ns < STALL_NS || (is_recent && length_ns <= 2 * waiter->longest_ns))
        return 0;
    waiter->longest_ns = length_ns;
    waiter->longest_at_ns = now;
    return 1;
}

// Returns the weight of a part that is shorter than the threshold, which is mostly 0.
INLINE u64 weigh(struct pm_waiter *waiter, u64 length_ns, u64 threshold_ns) {
    u64 weight_ns = 0;
    UNROLLED
    for (int points = 0; points < 3; points++) {  // the present one, and two new ones at most
        u64 is_held = is_less(waiter->to_point_ns, length_ns);
        u64 point_ns = (threshold_ns >> 4) * random_number() >> 28;
        weight_ns += is_held * waiter->stratum_ns;
        waiter->to_point_ns += is_held * (waiter->past_point_ns + point_ns);
        waiter->past_point_ns += is_held * (threshold_ns - point_ns - waiter->past_point_ns);
        waiter->stratum_ns += is_held * (threshold_ns - waiter->stratum_ns);
    }
    waiter->to_point_ns -= length_ns;
    waiter->widest_ns += debt_of(waiter->stratum_ns, waiter->widest_ns);
    return weight_ns;
}

// Gives up a stratum that is far too wide. It goes by the clock, since to do so at a point would
// favour whatever comes after points.
INLINE void review(struct pm_waiter *waiter, u64 threshold_ns, u64 now) {
    if (waiter->since_ns < waiter->review_ns)
        return;
    waiter->review_ns = now + REVIEW_NS;
    if (waiter->widest_ns > 8 * threshold_ns)
        waiter->to_point_ns = waiter->stratum_ns = waiter->past_point_ns = waiter->widest_ns = 0;
}

INLINE void begin_wait(struct pm_waiter *waiter, u8 state, u64 now) {
    waiter->woken_ns = state == PM_RUNNABLE ? now : 0;
    waiter->waker_pid = waiter->waker_tid = 0;
    waiter->state = state;
    waiter->flags = waiter->is_long = waiter->is_listed = 0;
    waiter->since_ns = now;
}

// Whether a wait is short and holds no point, as with nearly all.
INLINE int is_trifling(const struct pm_waiter *waiter, u64 length_ns) {
    return length_ns < PM_LOWEST_THRESHOLD_NS && length_ns <= waiter->to_point_ns &&
           !waiter->is_listed && waiter->since_ns < waiter->review_ns;
}

// Returns whether it has ended the wait.
INLINE int end_if_trifling(struct pm_waiter *waiter, u64 now) {
    u64 length_ns = now - waiter->since_ns;
    if (!is_trifling(waiter, length_ns))
        return 0;
    waiter->to_point_ns -= length_ns;
    waiter->since_ns = 0;
    return 1;
}

// Ends any other wait, and describes it. Returns whether it is to be recorded.
INLINE int end_wait(struct pm_waiter *waiter, u64 threshold_ns, u64 now, struct pm_wait *wait) {
    // A thread that nobody had to wake has never slept.
    u64 asleep_ns = debt_of(waiter->woken_ns, waiter->since_ns);
    u64 queued_ns = debt_of(now, waiter->since_ns + asleep_ns);
    wait->times_ns[PM_ASLEEP] = waiter->since_ns;
    wait->times_ns[PM_QUEUED] = waiter->since_ns + asleep_ns;
    wait->times_ns[PM_WAIT_PARTS] = waiter->since_ns + asleep_ns + queued_ns;
    wait->threshold_ns = threshold_ns;
    wait->other_pid = waiter->waker_pid;
    wait->other_tid = waiter->waker_tid;
    wait->state = waiter->state;
    wait->flags = waiter->flags;

    review(waiter, threshold_ns, now);
    int is_whole = waiter->is_listed | waiter->is_long | !is_less(asleep_ns, threshold_ns);
    wait->weights_ns[PM_ASLEEP] = is_whole ? PM_WHOLE : (s64)weigh(waiter, asleep_ns, threshold_ns);
    is_whole = waiter->is_listed || is_long(waiter, queued_ns, threshold_ns, now);
    wait->weights_ns[PM_QUEUED] = is_whole ? PM_WHOLE : (s64)weigh(waiter, queued_ns, threshold_ns);
    waiter->since_ns = 0;
    return (wait->weights_ns[PM_ASLEEP] | wait->weights_ns[PM_QUEUED]) != 0;
}
