// SPDX-License-Identifier: Apache-2.0 OR GPL-2.0-only
//
// Finds a process's interpreter among its mappings. The recorder says only which files are CPython,
// so a fork or a launch needs nothing of it.
#pragma once

#include "common/vmas.h"
#include "maps.h"

#define PROCESS_SLOTS 8192
#define VM_EXEC 4
#define FEW_PLACES 64
// After a search of N places, the next waits N times this if the code has changed, and else ten
// times as long and a second. A place takes about 0.3 µs.
#define WAIT_NS_A_PLACE 300000

#if defined(AT_inode_i_mtime_sec)
#define AT_MODIFIED AT_inode_i_mtime_sec
#elif defined(AT_inode___i_mtime)
#define AT_MODIFIED AT_inode___i_mtime
#else
#define AT_MODIFIED AT_inode_i_mtime
#endif

// Its threads write to this with no lock, and two pids may share one. So what has been found holds
// only under its seal.
struct process {
    u64 identity;
    u64 stamp;   // changes with its identity, and with the amount of code that it maps
    u64 missed;  // samples under that stamp, with no interpreter found

    u64 seal, start;
    struct pm_python_segment segment;

    // The latest search, which goes down from the stack, since libpython is among the first mapped.
    u64 searched;  // stands for the stamp and the builds, as they were when it began
    u64 below;     // where it goes on, or 0 once it is over
    u64 places, ended_ns;
};

BPF_ARRAY(processes, struct process, PROCESS_SLOTS);
BPF_HASH(builds, struct pm_python_segment, struct pm_python_build, 4096);

static struct process *process_of(u64 task) {
    u32 slot = half(task + AT_task_struct_tgid) % PROCESS_SLOTS;
    return processes.lookup(&slot);
}

INLINE u64 seal_of(u64 stamp, u64 start, const struct pm_python_segment *segment) {
    u64 file = mix(mix(segment->inode, segment->size), segment->modified_seconds);
    return mix(mix(mix(stamp, start), file), segment->offset);
}

// Counts a sample that has no frames, since the interpreter has yet to be found.
static int count_missed(struct process *process) {
    process->missed += is_for_samples();
    return KEEP_SAMPLE;
}

// Brings the process's identity and stamp up to date.
INLINE void note_sample(struct walk *w, struct process *process, u64 task) {
    u64 identity = mix(mix(w->mm, start_time_of(task)), half(task + AT_task_struct_self_exec_id));
    w->stamp = mix(identity, word(w->mm + AT_mm_struct_exec_vm));
    if (process->identity != identity)
        __builtin_memset(process, 0, sizeof *process);
    if (process->stamp != w->stamp)
        process->missed = 0;
    process->identity = identity;
    process->stamp = w->stamp;
}

static int take_build(struct walk *w, struct pm_python_segment *segment) {
    struct pm_python_build *build = builds.lookup(segment);
    if (build)
        w->build = *build;
    return build != NULL;
}

// Takes the interpreter that an earlier sample has found, if there is one.
INLINE int recall_interpreter(struct walk *w, struct process *process) {
    struct pm_python_segment segment = process->segment;
    w->start = process->start;
    return process->seal == seal_of(w->stamp, w->start, &segment) && take_build(w, &segment);
}

// Takes the interpreter of this mapping, if it is of one.
INLINE int try_mapping(struct walk *w, struct process *process, u64 vma) {
    if (!vma || !(word(vma + AT_vm_area_struct_vm_flags) & VM_EXEC))
        return 0;
    u64 file = word(vma + AT_vm_area_struct_vm_file);
    if (!file || word(vma + AT_vm_area_struct_vm_mm) != w->mm)
        return 0;
    u64 inode = word(file + AT_file_f_inode);
    struct pm_python_segment segment = {
        .inode = word(inode + AT_inode_i_ino),
        .size = word(inode + AT_inode_i_size),
        .modified_seconds = word(inode + AT_MODIFIED),
        .offset = word(vma + AT_vm_area_struct_vm_pgoff) * PAGE_BYTES,
    };
    if (!take_build(w, &segment)) {
        segment.inode = 0;
        if (!take_build(w, &segment))
            return 0;
    }
    process->start = w->start = word(vma + AT_vm_area_struct_vm_start);
    process->segment = segment;
    process->seal = seal_of(w->stamp, w->start, &segment);
    process->searched = process->below = process->places = 0;
    return 1;
}

// Returns whether to search, having begun another search if one is due.
INLINE int prepare_search(struct walk *w, struct process *process, u64 task) {
    u64 builds_added = setting(PM_PYTHON_BUILDS_ADDED);
    if (!builds_added)
        return 0;
    if (!process->below) {
        u64 state = mix(w->stamp, builds_added);
        u64 wait_ns = process->places > FEW_PLACES ? process->places * WAIT_NS_A_PLACE : 0;
        if (process->searched == state)  // the tree may have been changing under the last one
            wait_ns = 10 * wait_ns + 1000000000;
        if (bpf_ktime_get_ns() - process->ended_ns < wait_ns)
            return 0;
        process->searched = state;
        process->below = word(w->mm + AT_mm_struct_start_stack);
        process->places = 0;
    }
    struct process *parent = process_of(word(task + AT_task_struct_real_parent));
    // The last is tried first. A program that holds an interpreter overrides any library's.
    w->hints[0] = parent ? parent->start : 0;
    w->hints[1] = process->start;
    w->hints[2] = word(w->mm + AT_mm_struct_start_code);
    w->hints_left = 3;
    w->searches = 0;
    return 1;
}

enum outcome { GO_ON, FOUND, OVER };

// Looks at the next hint, or else at the next mapping or hole down.
INLINE enum outcome search_one_place(struct walk *w, struct process *process) {
    u64 is_hint = is_less(0, w->hints_left);
    w->hints_left -= is_hint;
    u64 below = process->below;
    u64 address = is_hint * w->hints[w->hints_left & 3] + (1 - is_hint) * (below - 1);
    u64 start;
    struct place place = find_place(w->mm, address, &start);
    if (try_mapping(w, process, place.vma))
        return FOUND;
    if (is_hint)
        return GO_ON;
    if (!place.end || !below)  // the tree is being changed, or another thread has finished
        return OVER;
    process->places++;
    process->below = start < below ? start : 0;
    if (process->below)
        return GO_ON;
    process->ended_ns = bpf_ktime_get_ns();
    return OVER;
}
