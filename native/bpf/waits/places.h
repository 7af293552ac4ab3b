// SPDX-License-Identifier: Apache-2.0 OR GPL-2.0-only
//
// The table of threads whose waits are followed.
//
// It is looked in three times a switch, where the kernel's hash table costs a busy database half a
// percent. So it is an array, in which each task has a home. Only a task that finds its home taken
// goes elsewhere, and into a hash table that says where.
#pragma once

#include "common/tasks.h"
#include "common/waits.h"

#define TRIES 32

BPF_ARRAY(places, struct pm_place, 1 << PM_PLACE_BITS);
BPF_HASH(displaced, u64, u32, 1 << PM_PLACE_BITS);  // the number of a place, by task

// The first try gives the task's home.
INLINE u32 number_to_try(u64 task, u64 tries) {
    return (task + tries) * MIXER >> (64 - PM_PLACE_BITS);
}

static struct pm_place *place_at(u32 number) {
    return places.lookup(&number);
}

static struct pm_place *place_of(u64 task) {
    struct pm_place *home = place_at(number_to_try(task, 0));
    if (!home || home->task == task)
        return home;
    u32 *number = home->has_displaced ? displaced.lookup(&task) : NULL;
    return number ? place_at(*number) : NULL;
}

static struct pm_waiter *waiter_of(u64 task) {
    struct pm_place *place = place_of(task);
    return place ? &place->waiter : NULL;
}

// Returns whether the caller has it alone. Not every kernel and compiler can compare and swap.
static int claim(struct pm_place *place) {
    __sync_fetch_and_add(&place->claims, 1);
    if (*(volatile u32 *)&place->claims == 1)
        return 1;
    __sync_fetch_and_add(&place->claims, -1);
    return 0;
}

static void release(struct pm_place *place) {
    place->task = 0;
    __sync_fetch_and_add(&place->claims, -1);
}

// Returns a place that has been claimed, with its number set, or NULL.
static struct pm_place *claim_any(u64 task) {
    ROLLED
    for (u64 tries = 0; tries < TRIES; tries++) {
        u32 number = number_to_try(task, tries);
        struct pm_place *place = place_at(number);
        if (place && claim(place)) {
            place->number = number;
            return place;
        }
    }
    return NULL;
}

// Gives a task that has none a place, with a waiter that is all zeros. NULL means there is no room.
static struct pm_place *give_place(u64 task) {
    struct pm_place *home = place_at(number_to_try(task, 0));
    struct pm_place *place = home ? claim_any(task) : NULL;
    if (!place)
        return NULL;
    __builtin_memset(&place->waiter, 0, sizeof place->waiter);
    u32 number = place->number;
    if (number != number_to_try(task, 0)) {
        home->has_displaced = 1;
        if (displaced.insert(&task, &number)) {  // a scan and the task itself have come at once
            release(place);
            return place_of(task);
        }
    }
    place->task = task;
    return place;
}

static void take_place_back(u64 task) {
    struct pm_place *place = place_of(task);
    if (!place)
        return;
    if (place->number != number_to_try(task, 0))
        displaced.delete(&task);
    release(place);
}
