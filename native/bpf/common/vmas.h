// SPDX-License-Identifier: Apache-2.0 OR GPL-2.0-only
//
// Looks an address up in the kernel's own tree of mappings. bpf_find_vma cannot, since it wants the
// very lock that the task is holding.
#pragma once

#include "common/tasks.h"

#define HUGETLBFS_MAGIC 0x958458f6
#define LONGEST_WALK 32        // mappings and holes. The verifier walks each turn of a loop
#define TRACKED_FLAGS 0x20087  // VM_READ, VM_WRITE, VM_EXEC, VM_MAYSHARE and VM_DONTCOPY

// A mapping, or else the hole that reaches up to `end`. All zeros if the tree made no sense.
struct place {
    u64 vma, end;
};

#ifdef AT_mm_struct_mm_mt  // a maple tree, from Linux 6.1

enum { LEAF_NODE = 1, RANGE_NODE, GAP_NODE };  // enum maple_type
#define WIDEST_PIVOTS (AT_maple_range_64_slot - AT_maple_range_64_pivot)

// A pivot that is unused is 0, and the rest are odd.
INLINE u64 is_below(u64 pivot, u64 address) {
    return is_less(pivot - 1 >> 1, address >> 1);
}

// A node is bisected with no branch. With branches in a third nested loop, the verifier of
// Linux 6.18 forgets which states it has seen, and runs out of steps.
//
// `first` may be NULL. If not, it is set to where the place starts.
INLINE struct place find_place(u64 mm, u64 address, u64 *first) {
    if (first)
        *first = 0;
    u64 entry = word(mm + AT_mm_struct_mm_mt + AT_maple_tree_ma_root);
    u64 last = ~0ull - 2;
    ROLLED
    for (int depth = 0; depth < 10; depth++) {
        u64 type = entry >> 3 & 15;
        u64 pivot = (entry & ~255ull) + AT_maple_range_64_pivot;
        u64 at = 0;
        u64 slots = WIDEST_PIVOTS -
                    is_less(RANGE_NODE, type) * (AT_maple_range_64_slot - AT_maple_arange_64_slot);
        ROLLED
        for (u64 step = 8 * sizeof(u64); step >= sizeof(u64); step /= 2) {
            u64 tried = at + step - sizeof(u64);
            at += step * (is_below(word(pivot + tried), address) & is_less(tried, slots));
        }
        // A slot holds the range that ends at its pivot. The last in use ends where the node does.
        u64 limit = word(pivot + at);
        if (first)
            *first += (word(pivot + at - sizeof(u64)) + 1 - *first) * is_less(0, at);
        last += (limit - last) * opaque(is_below(limit, last) & is_less(at, slots));
        entry = word(pivot + slots + at);
        if (opaque(type - RANGE_NODE) > GAP_NODE - RANGE_NODE) {
            u64 is_leaf = is_less(type ^ LEAF_NODE, 1);
            return (struct place){entry * is_leaf, (last + 1) * is_leaf};
        }
    }
    return (struct place){};
}

#else  // a red-black tree

INLINE struct place find_place(u64 mm, u64 address, u64 *first) {
    if (first)
        *first = 0;
    u64 node = word(mm + AT_mm_struct_mm_rb);
    u64 next = ~0ull;
    ROLLED
    for (int depth = 0; depth < 48; depth++) {
        if (!node)
            return (struct place){0, next};
        u64 vma = node - AT_vm_area_struct_vm_rb;
        u64 start = word(vma + AT_vm_area_struct_vm_start);
        u64 end = word(vma + AT_vm_area_struct_vm_end);
        // As in the maple tree's walk, only the way out of the loop is a branch.
        u64 is_before = is_less(address >> 1, start >> 1);
        u64 is_after = 1 - is_less(address >> 1, end >> 1);
        if (first)
            *first += (start + (end - start) * is_after - *first) * (1 - is_before);
        if (!opaque(is_before | is_after))
            return (struct place){vma, end};
        next += (start - next) * is_before;
        node = word(node + AT_rb_node_rb_left * is_before + AT_rb_node_rb_right * is_after);
    }
    return (struct place){};
}

#endif

INLINE struct place place_of(u64 mm, u64 address) {
    return find_place(mm, address, NULL);
}

// Returns a hash that changes if the mapping is replaced, split or resized, even if the kernel
// uses its structure again.
INLINE u64 fingerprint_of(struct place place) {
    if (!place.vma)
        return 0;
    u64 offset = word(place.vma + AT_vm_area_struct_vm_pgoff);
    u64 file = word(place.vma + AT_vm_area_struct_vm_file);
    u64 start = word(place.vma + AT_vm_area_struct_vm_start);
    u64 flags = word(place.vma + AT_vm_area_struct_vm_flags);
    const u64 prime = 1000003;
    return ((((place.vma * prime + place.end) * prime + start) * prime + offset) * prime + file) *
               prime +
           flags;
}

// Whether `copy` shows what `vma` does, `shift` bytes further on.
INLINE int looks_alike(u64 vma, u64 copy, u64 shift) {
    u64 file = word(vma + AT_vm_area_struct_vm_file);
    u64 apart =
        word(copy + AT_vm_area_struct_vm_start) - word(vma + AT_vm_area_struct_vm_start) - shift;
    u64 pages_apart =
        word(copy + AT_vm_area_struct_vm_pgoff) - word(vma + AT_vm_area_struct_vm_pgoff);
    u64 flags = word(copy + AT_vm_area_struct_vm_flags) ^ word(vma + AT_vm_area_struct_vm_flags);
    return !((file ^ word(copy + AT_vm_area_struct_vm_file)) | (flags & TRACKED_FLAGS) |
             (file ? apart - pages_apart * PAGE_BYTES : 0));
}

// Whether it may be part of a System V segment that was attached at this address. Unlike most
// files, a segment's has private data.
INLINE int is_placed(u64 vma, u64 address) {
    u64 offset = word(vma + AT_vm_area_struct_vm_pgoff) * PAGE_BYTES;
    u64 file = word(vma + AT_vm_area_struct_vm_file);
    return word(vma + AT_vm_area_struct_vm_start) - offset == address && file &&
           word(file + AT_file_private_data);
}

// Nothing of a segment that was attached at `start` is left below the address that this returns.
INLINE u64 first_remains(u64 mm, u64 start) {
    u64 at = start;
    ROLLED
    for (int i = 0; i < LONGEST_WALK; i++) {
        struct place place = place_of(mm, at);
        if (place.end <= at || (place.vma && is_placed(place.vma, start)))
            break;
        at = place.end;
    }
    return at;
}

// What mremap rounds lengths up to.
INLINE u64 page_size_of(u64 vma) {
    u64 file = word(vma + AT_vm_area_struct_vm_file);
    if (!file)
        return PAGE_BYTES;
    u64 super = word(word(file + AT_file_f_inode) + AT_inode_i_sb);
    return word(super + AT_super_block_s_magic) == HUGETLBFS_MAGIC
               ? word(super + AT_super_block_s_blocksize)
               : PAGE_BYTES;
}
