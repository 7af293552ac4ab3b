// What Python calls in code/, which decodes machine instructions.
#pragma once

#include <stddef.h>
#include <stdint.h>

enum { PM_NO_TARGET = -1, PM_LEAVES = -2 };  // the second is for a return, or a jump to other code
enum { PM_UNKNOWN_RISE = -0x7fffffff };

// An instruction, other than a call, that moves the stack pointer or may not lead to the next.
struct pm_mark {
    int32_t last_byte;
    int32_t target;   // within the code, or one of those two
    int32_t goes_on;  // whether it may lead to the next instruction
    int32_t rise;     // of the stack pointer
};

// Lists those in some of this machine's code, which holds no data, up to the room for them.
size_t pm_list_marks(const uint8_t *code, int32_t size, struct pm_mark *to, size_t room);
