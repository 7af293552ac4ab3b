// SPDX-License-Identifier: Apache-2.0 OR GPL-2.0-only
//
// Works out what an mremap did. Under the lock its result is not yet to be had, so this goes by the
// mappings before and after.
#pragma once

#include "calls.h"
#include "common/vmas.h"

INLINE void begin_mremap(struct call *call) {
    u64 start = call->args[0];
    u64 flags = call->args[3];
    u64 to = call->args[4];
    struct place source = place_of(call->mm, start);
    u64 rest = (source.vma ? page_size_of(source.vma) : PAGE_BYTES) - 1;
    call->args[1] += -call->args[1] & rest;
    call->args[2] += -call->args[2] & rest;
    u64 length = call->args[1];
    u64 new_length = call->args[2];
    call->is_hopeless = !source.vma || start & (PAGE_BYTES - 1) || !new_length || flags > 7;
    if (!(flags & (MREMAP_FIXED | MREMAP_DONTUNMAP)))
        return;
    call->is_hopeless |= !(flags & MREMAP_MAYMOVE) || to & (PAGE_BYTES - 1);
    call->is_hopeless |= flags & MREMAP_DONTUNMAP && length != new_length;
    call->is_hopeless |= start + length > to && to + new_length > start;
    call->before = fingerprint_of(place_of(call->mm, to));
}

// How much of a MREMAP_DONTUNMAP was done, going by what is now at its target. More than all,
// if that is too far to look.
INLINE u64 copied_length(u64 mm, u64 start, u64 length, u64 to) {
    u64 done = 0;
    ROLLED
    for (int i = 0; i < LONGEST_WALK; i++) {
        struct place source = place_of(mm, start + done);
        if (source.vma) {
            struct place copy = place_of(mm, to + done);
            if (!copy.vma || !looks_alike(source.vma, copy.vma, to - start))
                return done;
            if (copy.end - to < length && copy.end - to < source.end - start)
                return done;
        }
        done = source.end - start;
        if (done >= length)
            return length;
    }
    return ~0ull;
}

// Returns the kind of report, or 0 if nothing moved. `result` is 0 unless it is known to be
// success.
INLINE u16 finish_mremap(struct call *call, struct place source, s64 growth, u64 result,
                         u64 *values, u16 *is_unsure) {
    u64 start = call->args[0], length = call->args[1], new_length = call->args[2],
        flags = call->args[3];
    u64 to = call->found ? call->found : call->args[4];
    int is_copy = flags & MREMAP_DONTUNMAP || !length;
    if (!(flags & MREMAP_FIXED) && new_length < length) {
        values[PM_START] = start + new_length;
        values[PM_END] = start + length;
        return result || (UNDER_LOCK && growth < 0) ? PM_UNMAPPED : 0;
    }
    if (result) {
        to = result;
    } else if (call->is_hopeless) {
        return 0;
    } else if (!call->found && !(flags & (MREMAP_FIXED | MREMAP_DONTUNMAP))) {
        if (!UNDER_LOCK || growth <= 0 || !source.vma || source.end < start + new_length)
            return 0;
        to = start;
    } else {
        struct place target = place_of(call->mm, to);
        if (!target.end)
            return 0;
        if (call->found) {
            if (growth <= 0)
                return 0;
            // It asks for more room than it needs when it wants to align to a huge page.
            if (!target.vma)
                to = target.end;
        } else if (!target.vma) {  // it failed, perhaps after clearing the way
            values[PM_START] = to;
            values[PM_END] = target.end;
            return growth < 0 ? PM_UNMAPPED : 0;
        } else if (is_copy != (source.vma != 0)) {
            return 0;
        } else if (is_copy && !looks_alike(source.vma, target.vma, to - start)) {
            return 0;  // it only split the target, and then met a seal
        } else {
            // The size of its first mapping, or of the hole that it left.
            u64 first = source.end - start;
            if (first < length && length == new_length) {
                // From Linux 6.17 it may move several mappings, and fail after some.
                u64 done = is_copy ? copied_length(call->mm, start, length, to) : first;
                if (!done)
                    return 0;
                *is_unsure = done > length;
                if (done < length)
                    length = new_length = done;
            } else if (is_copy && target.end - to < new_length) {
                return 0;
            }
            if (is_copy && length <= first && fingerprint_of(target) == call->before &&
                !(UNDER_LOCK && growth))
                return 0;
        }
    }
    values[PM_MOVED_FROM] = start;
    values[PM_MOVED_LENGTH] = length;
    values[PM_MOVED_TO] = to;
    values[PM_MOVED_NEW_LENGTH] = new_length;
    return PM_MOVED;
}
