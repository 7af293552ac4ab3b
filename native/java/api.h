// What the unwinder and the reader of JVMs tell each other. drain/api.h has the calls.
#pragma once

#include "runtimes/api.h"

enum pm_java_subject {
    PM_JAVA_INTERRUPTED,  // a pc at which a thread was
    PM_JAVA_RETURN,       // or to which it will return
    PM_JAVA_METHOD,       // the address of a Method, from an interpreted frame
    PM_JAVA_PRESENT,      // nothing, but that the JVM be looked at
    PM_JAVA_PROCESS,      // which JVM a program is, if any. The address only tells programs apart
};

struct pm_java_request {
    uint64_t address;
    uint32_t jvm;  // its number, from 1 up; or with PM_JAVA_PROCESS, a pid
    uint32_t subject;
};

// How a frame is crossed.
enum pm_java_step {
    PM_JAVA_NO_FRAME,     // nothing returns here
    PM_JAVA_UNKNOWN,      // it cannot be
    PM_JAVA_FIXED,        // its return address is the last word of `frame_bytes`, or in a register
    PM_JAVA_INTERPRETED,  // by the frame pointer, below which is its method
    PM_JAVA_LINKED,       // by the frame pointer
    PM_JAVA_SOUGHT,       // as any code is that has no table
    PM_JAVA_DEOPTIMISED,  // as its true pc says, which is `frame_bytes` above its stack pointer
    PM_JAVA_STEPS
};

enum {
    PM_JAVA_HAS_FRAME_POINTER = 1,  // the caller's, below the return address
    PM_JAVA_LOSES_SP = 2,
    PM_JAVA_NEEDS_COMPILED_CALLER = 4,
    PM_JAVA_IS_AT_ENTRY = 8,  // of an interpreted method
    PM_JAVA_IS_CALLING = 16,  // the interpreter may have pushed a return address
};

enum { PM_NO_REGISTER = 255 };

struct pm_java_frame {
    uint64_t key;    // of its function's description
    int64_t offset;  // of its bytecode, or as line_at takes it
};

// An answer. Its frames follow it, innermost first. A method that a step finds replaces them.
struct pm_java_site {
    uint64_t since_ns, until_ns;  // it holds between these, in its epoch
    uint64_t bytecodes;           // where a Method's begin; or a program's JVM, or 0
    uint32_t bytecode_size;
    int32_t frame_bytes;
    uint8_t step, flags, shortfall, count;
    // Registers that have what the frame lacks. The first is for a stack with no return address.
    uint8_t other_return_register, return_register, sender_register, method_register;
    uint8_t bytecode_register, base_register, unused[6];
};

// What a look at a JVM has found. Within an epoch, none of its code or classes is freed.
struct pm_java_look {
    uint64_t time_ns;  // up to which the epoch has lasted or, with a shortfall, that will
    uint64_t epoch;
    uint64_t code_start, code_end;
    uint64_t stamp;  // what BPF reads with each stack, during this epoch
    uint32_t uid;
    uint8_t shortfall;  // why it was not read
    // Whether a stack with that stamp is of this epoch: at any time, or if the JVM then ends.
    uint8_t trusts_stamps, trusts_last_stamps;
};
