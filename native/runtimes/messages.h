// SPDX-License-Identifier: Apache-2.0 OR GPL-2.0-only
//
// What the recorder tells the BPF program that reads runtimes, and what that sends back. None of it
// is stored.
//
// A message goes to its CPU's ring of samples, just ahead of the sample that it is about, or to the
// ring of stacks, just after its stack. Each begins with `raw_size`, which perf_event writes.
#pragma once

#include <stdint.h>

// Why a sample lacks some or all of its runtime's frames.
enum pm_shortfall {
    PM_NO_SHORTFALL,
    PM_UNKNOWN_VERSION,
    PM_FREE_THREADED,
    PM_MET_LATE,          // the interpreter had yet to be found
    PM_HALF_BUILT,        // or corrupt
    PM_UNREADABLE,        // a page was not there
    PM_TOO_MANY_THREADS,  // to search
    PM_TOO_DEEP,          // the innermost frames are kept
    PM_NO_ROOM,           // in the ring, or in the budget for names
    PM_REPLACED,          // a JVM may have freed the code or the class before it was read
    PM_ENDED,             // a JVM ended before it was read
    PM_SHORTFALLS
};

// Where CPython's structures have their members. scripts/python-layouts defines each.
struct pm_python_layout {
    uint16_t first_interpreter, next_interpreter, first_thread;
    uint16_t thread_id, thread_frame, thread_cframe, thread_stack_top;
    uint16_t cframe_frame, cframe_previous;
    uint16_t frame_size, frame_previous, frame_code, frame_instruction, frame_entry;
    uint16_t code_size, code_name, code_file, code_lines;
    uint16_t code_first_line, code_first_traceable, code_version;
    uint16_t ascii_size, compact_size;
};

// These are the same in every version that is read, which that script checks.
enum {
    PM_PY_OBJECT_TYPE = 8,
    PM_PY_OBJECT_SIZE = 16,
    PM_PY_TYPE_BASIC_SIZE = 32,
    PM_PY_TYPE_FLAGS = 168,
    PM_PY_IS_TEXT = 0x10000000,  // one of those flags
    PM_PY_TEXT_STATE = 32,
    PM_PY_BYTES_DATA = 32,
    PM_PY_THREAD_PREVIOUS = 0,
    PM_PY_THREAD_NEXT = 8,
    PM_PY_OWNED_BY_C = 3,  // and above, from 3.12
};

// An executable segment of a file, by what BPF can see of it from a mapping.
struct pm_python_segment {
    uint64_t inode;  // 0 stands for any, since stat on an overlay may give another
    uint64_t size, modified_seconds, offset;
};

// The CPython that has that segment. Addresses count from the segment's first page.
struct pm_python_build {
    uint64_t runtime, evaluator, evaluator_size;
    uint8_t minor;
    uint8_t shortfall;  // of all its stacks, if it cannot be read
    struct pm_python_layout layout;
};

// The indexes of the program's `settings`.
enum {
    PM_PYTHON_BUILDS_ADDED,
    PM_PYTHON_EPOCH,  // when it changes, every code object is described again
};

enum { PM_ONLY_THREAD = 1 };  // in the place of a thread pointer

enum pm_message { PM_PYTHON_STACK = 1, PM_DESCRIPTION = 2, PM_JAVA_STACK = 3 };

struct pm_python_frame {
    uint64_t key;     // of its code
    uint64_t anchor;  // with `ends_run`: an address in its evaluator's native frame, or 0
    int32_t offset;   // of its instruction, in bytes. It is negative before the first
    uint32_t ends_run;
};

enum { PM_MAX_PYTHON_FRAMES = 1024 };

// A thread's frames, innermost first. A run is those that one call of the evaluator is running.
struct pm_python_stack {
    uint32_t raw_size;
    uint8_t message, minor, shortfall;
    uint8_t is_joined;  // from those of several interpreters
    uint32_t uid, count;
    uint32_t missed;         // samples of the process, before its interpreter was found
    uint32_t lacks_anchors;  // they are not to be believed
    uint64_t evaluator, evaluator_size;
    struct pm_python_frame frames[PM_MAX_PYTHON_FRAMES];
};

// In bytes. What is longer is cut.
enum { PM_LONGEST_FUNCTION_TEXT = 4092, PM_LONGEST_LINE_TABLE = 16383 };

// In the place of a version's minor number: pairs of uint16_t, an offset and the line that it
// begins.
enum { PM_LINES_IN_PAIRS = 0 };
// In the place of an offset.
enum { PM_BEFORE_FIRST_LINE = -1, PM_WITHOUT_LINE = 0x7fffffff };

// A code object, a method or a stub, at first sight.
struct pm_description {
    uint32_t raw_size;
    uint8_t message, minor;
    uint8_t name_width, file_width;  // of a character, in bytes
    uint64_t key;
    uint32_t uid;
    int32_t first_line;
    uint16_t name_size, file_size, lines_size;
    uint8_t lacks_lines;   // the table is not whole
    uint8_t kind;          // enum pm_function_kind
    uint8_t bytes[24584];  // its name, its file and its line table
};

enum { PM_MOST_JVMS = 256, PM_JAVA_COUNTERS = 4 };

// A JVM, as the recorder tells of it.
struct pm_jvm {
    uint64_t counters[PM_JAVA_COUNTERS];  // the addresses of the words whose sum is its stamp
    uint32_t counter_count;
    uint32_t copied_by_hooks;  // how much of a stack
    uint32_t depth_factor;     // a stack is read up to this many times what perf_event copies
    uint32_t unused;
};

enum { PM_JAVA_PIECES = 4, PM_JAVA_PIECE_BYTES = 24576 };

// A JVM's stamp, and a piece of a thread's stack. BPF makes it in the room for a description.
struct pm_java_stack {
    uint32_t raw_size;
    uint8_t message, has_stamp, is_first, is_last;
    uint64_t stamp;
    uint64_t address, top;  // of this piece, and of the whole stack
    uint64_t size;
    uint8_t bytes[PM_JAVA_PIECE_BYTES];
};
