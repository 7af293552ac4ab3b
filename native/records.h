// SPDX-License-Identifier: Apache-2.0 OR GPL-2.0-only
//
// The kinds, flags and payloads of the records that a recording holds.
//
// This is their only definition. The BPF programs and the C include it, and Python reads it through
// cffi (perfmapd/native/records.py). Recordings hold these numbers, so add to them, and never
// change one.
#pragma once

#include <stdint.h>

// ---- Journal entries ----

enum pm_kind {
    // From perf_event and from the drain:
    PM_MMAP = 1,
    PM_FORK = 2,
    PM_EXIT = 3,
    PM_COMM = 4,       // the text is the thread's new name
    PM_EXEC = 5,       // the text is the new program's name
    PM_SEEN = 6,       // a thread's first sample in a block
    PM_OVERFLOW = 7,   // map events may be missing from its time on
    PM_PROCFS = 8,     // the text is what the recorder read from /proc, in JSON
    PM_CLOCK = 21,     // the wall clock was set, or the machine slept
    PM_BUDGET = 23,    // its flags are what the drain leaves out of this process from now on
    PM_FUNCTION = 24,  // a runtime's. The text is its name, and then its file

    // From the unmap probe:
    PM_UNMAPPED = 9,
    PM_MOVED = 10,            // by mremap
    PM_DETACHED = 11,         // by shmdt
    PM_IMPLICIT_UNMAP = 12,   // any other call has ended, and may have removed memory
    PM_MAP_FIXED_BEGIN = 13,  // the thread's next PM_MMAP is new memory, and no mprotect
    PM_ADVISED = 14,          // MADV_DONTFORK or MADV_DOFORK
    PM_DUP_MMAP = 15,         // a fork holds the mmap lock
    PM_FORKED = 16,
    PM_EXEC_DONE = 17,
    PM_SYSCALL_BEGIN = 18,  // a call begins that is reported at its exit, outside the mmap lock
    PM_ATTACHING = 19,      // an shmat begins
    PM_OBSERVED = 20,       // a reading of a process's credentials and cgroup
    PM_OVERLAID = 22,       // corrects the thread's next PM_MMAP, and is not stored
    PM_CRASHED = 25,
    PM_STACKLESS = 26,  // the thread's last stack is not that of its next call. It is not stored
    PM_COMMAND = 27,    // the text is the arguments of a program that has just been loaded
};

// Bit N is set if a BPF program may report kind N. The drain counts any other as malformed.
enum { PM_PROBE_KINDS = 0xe5ffe00 };

enum { PM_VALUES = 5 };

struct pm_entry {
    uint16_t kind, flags;
    uint32_t pid, tid;
    uint32_t text;  // an index into the block's table of texts
    uint64_t time_ns;
    uint64_t values[PM_VALUES];  // indexed by the enums below
};

// What a BPF program sends. perf_event adds the thread and the time.
struct pm_report {
    uint16_t kind, flags;
    uint32_t values[2 * PM_VALUES];  // split, because perf aligns raw data to four bytes only
};

// The payload of the wakeup and cgroup-migration events, which is one uint32_t.
enum { PM_WAKEUP = 0, PM_CGROUP_MIGRATION = 1 };

// The system call behind a PM_UNMAPPED, PM_DETACHED, PM_IMPLICIT_UNMAP, PM_MAP_FIXED_BEGIN or
// PM_SYSCALL_BEGIN, in its flags.
enum pm_call {
    PM_CALL_OTHER = 0,  // any call that is not listed, or a page fault
    PM_CALL_MUNMAP = 1,
    PM_CALL_MREMAP = 2,
    PM_CALL_BRK = 3,
    PM_CALL_SHMDT = 4,
    PM_CALL_MMAP = 5,
    PM_CALL_MADVISE = 6,
    PM_CALL_CLONE = 7,
    PM_CALL_IO_DESTROY = 8,
    PM_CALL_SHMAT = 9,
    PM_CALL_MPROTECT = 10,
    PM_CALL_ENDING = 11,  // exec or exit
    PM_CALL_UNTOLD = 12,  // any that was over the budget for code, and touched this range
    // These are no calls, but other occasions for a stack.
    PM_CALL_CRASH = 13,
    PM_CALL_HANDLED_FAULT = 14,
    PM_CALL_WAIT = 15,
    PM_CALL_WAKING = 16,
};

// Which of a process's changes are left out, because it is over its budget.
enum pm_shedding { PM_SHED_NOTHING = 0, PM_SHED_DATA = 1, PM_SHED_ALL = 2 };

// Values that several kinds share.
enum {
    // An address range: of PM_MMAP, PM_UNMAPPED, PM_DETACHED, PM_IMPLICIT_UNMAP,
    // PM_MAP_FIXED_BEGIN and PM_ADVISED.
    PM_START = 0,
    PM_END = 1,
    // Of PM_DETACHED and PM_IMPLICIT_UNMAP.
    PM_REMOVED_BYTES = 2,
    // Of PM_OVERLAID and PM_COMMAND, whose reports are followed by a text.
    PM_TEXT_SIZE = 1,
    // Of PM_UNMAPPED, PM_MOVED, PM_DETACHED, PM_IMPLICIT_UNMAP, PM_FORKED and PM_EXEC_DONE: the
    // kernel's total_vm afterwards, in bytes, or 0 if that is not known.
    PM_TOTAL_VM = 4,
};

// PM_MMAP. The text is the path. The identity is generation << 32 | device.
enum { PM_MMAP_OFFSET = 2, PM_MMAP_INODE = 3, PM_MMAP_IDENTITY = 4 };
enum {
    PM_MMAP_PROT = 7,  // a mask of the PROT_* bits
    PM_MMAP_SHARED = 8,
    PM_MMAP_HUGETLB = 16,
};

// PM_OVERLAID has the start, inode and identity of a PM_MMAP. The report is followed by the names
// in the file's path, the last first, each with a NUL after it.
enum { PM_OVERLAID_DELETED = 1 };

// PM_FORK and PM_EXIT.
enum { PM_PARENT_PID = 0, PM_PARENT_TID = 1 };

// PM_SEEN. Only a notice has an address, and only a data sample a stack pointer.
enum { PM_SEEN_ADDRESS = 0, PM_SEEN_STACK_POINTER = 1 };

// PM_OVERFLOW.
enum { PM_OVERFLOW_UNTIL_NS = 0 };

// PM_CLOCK: the signed offsets of CLOCK_REALTIME and CLOCK_BOOTTIME from CLOCK_MONOTONIC.
enum { PM_CLOCK_WALL_NS = 0, PM_CLOCK_BOOT_NS = 1 };

enum pm_function_kind { PM_PYTHON_FUNCTION, PM_JAVA_FUNCTION, PM_JVM_STUB, PM_FUNCTION_KINDS };

// PM_FUNCTION, whose flags are its kind. Sizes are in bytes. A width, 1, 2 or 4, is a character's.
enum {
    PM_FUNCTION_NUMBER = 0,
    PM_FUNCTION_NAME_SIZE = 1,
    PM_FUNCTION_NAME_WIDTH = 2,
    PM_FUNCTION_FILE_WIDTH = 3,
};

// PM_MOVED.
enum { PM_MOVED_FROM = 0, PM_MOVED_LENGTH = 1, PM_MOVED_TO = 2, PM_MOVED_NEW_LENGTH = 3 };
enum { PM_MOVED_KEEPS_SOURCE = 1, PM_MOVED_MAY_BE_PARTIAL = 2 };

// PM_ADVISED. Without the flag it is MADV_DOFORK.
enum { PM_ADVISED_DONTFORK = 1 };

// PM_FORKED, whose values are the child's.
enum { PM_FORKED_PID = 0, PM_FORKED_BRK = 1 };
enum { PM_FORKED_SHARES_MM = 1, PM_FORKED_UNPROBED = 2 };

// PM_EXEC_DONE.
enum { PM_EXEC_DONE_HEAP = 0, PM_EXEC_DONE_STACK = 1 };

// PM_COMMAND.
enum { PM_COMMAND_CUT = 1 };

// PM_ATTACHING: the inode of the task's IPC namespace.
enum { PM_ATTACHING_NAMESPACE = 0 };

// PM_OBSERVED. Each pair of ids is gid << 32 | uid, in the order of the kernel's struct cred.
enum {
    PM_OBSERVED_PID = 0,
    PM_OBSERVED_REAL_IDS = 1,
    PM_OBSERVED_SAVED_IDS = 2,
    PM_OBSERVED_EFFECTIVE_IDS = 3,
    PM_OBSERVED_CGROUP = 4,
};
enum {
    PM_OBSERVED_DUMPABLE = 1,
    PM_OBSERVED_CAPABLE = 2,
    PM_OBSERVED_AT_BEGINNING = 4,  // of a program's life
    PM_OBSERVED_AT_END = 8,
};

// PM_CRASHED. Its stack has the time that is among its values. The signal is code << 32 | number.
// A pc of 0 is not known.
enum { PM_CRASHED_NS = 0, PM_CRASHED_SIGNAL = 1, PM_CRASHED_ADDRESS = 2, PM_CRASHED_PC = 3 };
enum {
    PM_CRASHED_READING = 1,
    PM_CRASHED_WRITING = 2,
    PM_CRASHED_EXECUTING = 4,
    PM_CRASHED_HAS_ADDRESS = 8,
    PM_CRASHED_BY_ANOTHER = 16,  // process, which sent the signal
    PM_CRASHED_BY_OOM = 32,
    // It is no crash, but the thread's last fault that had a handler. The crash follows.
    PM_CRASHED_HANDLED = 64,
};

// ---- What the probe sends with a stack, which is not stored ----

// The probe remembers in a slot which thread's stack the drain is holding. So a stack with the same
// slot ends that one.
enum { PM_STACK_SLOTS = 1024 };

// Each stack is copied by the first of three events that has room for it.
enum { PM_SMALL_STACK = 2048, PM_MEDIUM_STACK = 8192 };

// How many stacks a process may have each second, and the whole machine.
enum { PM_STACKS_A_SECOND = 2000, PM_ALL_STACKS_A_SECOND = 20000 };

struct pm_occasion {
    uint64_t start, end;  // of an mprotect
    uint64_t time_ns;     // of a signal
    uint32_t depth;       // of the stack in bytes, or 0 if that is not known
    uint16_t slot;        // of a call
    uint8_t call;
    uint8_t is_bad_jump;  // the pc is what could not be reached
};

// ---- Waits ----

// A record of the file of waits has these in the place of an event.
enum {
    PM_WAIT = 0x8000,  // every one

    PM_WAIT_STATE = 3,  // a mask, for one of the next four
    PM_SLEEPING = 0,
    PM_ON_DISK = 1,
    PM_RUNNABLE = 2,
    // It is no wait, but the thread that ended one. Its period is the waiter's pid << 32 | tid.
    PM_WAKER = 3,

    // It was chosen among short waits, and stands for its period. Any other lasted for its period,
    // up to its time.
    PM_WAIT_ESTIMATED = 4,
    PM_WAIT_BEGAN_EARLIER = 8,
    PM_WAIT_GOES_ON = 16,
    PM_WAIT_INTERRUPTED = 32,  // a timer or a device ended it, and no thread
};

// ---- Markers among a sample's callers ----

// No address lies in the top 4,095 values, so perf_event and the unwinder use them as markers.
enum {
    PM_LOWEST_MARKER = -4095,

    // As PERF_CONTEXT_*. The next address was interrupted, and is no return address.
    PM_CONTEXT_KERNEL = -128,
    PM_CONTEXT_USER = -512,

    // The last of an unwound sample's callers says how its stack ends.
    PM_ENDS_AT_ENTRY = -4001,
    PM_ENDS_DEEPER = -4002,    // than the copy of the stack had room for
    PM_ENDS_UNCOPIED = -4003,  // what is needed next is elsewhere, or the kernel could not read it
    PM_ENDS_UNKNOWN = -4004,   // at a frame whose caller cannot be found
    PM_ENDS_FALLBACK = -4005,  // as far as frame pointers could be trusted, with no unwinding

    // In the place of an ip. The record is no sample: its period is CPU time that its thread's
    // samples do not account for.
    PM_UNSAMPLED = -4010,
    // Likewise: no stack was taken of this wait or, in a query, of these bytes that were mapped.
    PM_NO_STACK = -4011,

    // A runtime's frames follow. They take the place of the native frame before, which runs them.
    PM_CONTEXT_RUNTIME = -4020,
    PM_CONTEXT_CALLERS = -4021,  // the user's return addresses go on
    PM_GAP = -4022,  // native frames are missing here, and what follows takes the place of none
    PM_RUNTIME_CUT = -4023,  // the interpreter's outer frames are missing too
};

// A runtime's frame is its function's number, and below that its line, or 0.
enum { PM_LINE_BITS = 24 };

// ---- The unmap probe's table of targets, which is not stored ----

enum { PM_TARGET_SAMPLED = 1, PM_TARGET_AWAITS_EXEC = 2 };
enum { PM_TARGET_HINTS = 4096 };
