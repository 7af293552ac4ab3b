// SPDX-License-Identifier: Apache-2.0 OR GPL-2.0-only
//
// What is known of a call, and how to read it from a task's registers in each ABI.
#pragma once

#include "common/records.h"
#include "common/tasks.h"

// A call under way, and how things stood when it began.
struct call {
    u64 mm, args[5], total;
    // mmap: the space's makeup. brk: the break. mremap: the fingerprint of the target's mapping.
    u64 before;
    u64 found;  // mremap: the start of the room that the kernel found for it
    u32 name;
    u16 is_hopeless;  // mremap: it can neither move nor grow anything
    u16 is_kept;      // see pending.h
};

#define CLONE3 435  // in every ABI, like the next
#define MAP_FIXED 0x10

enum { MREMAP_MAYMOVE = 1, MREMAP_FIXED = 2, MREMAP_DONTUNMAP = 4 };
enum { MADV_DONTFORK = 10, MADV_DOFORK = 11 };

INLINE int is_about_forks(u32 advice) {
    return advice == MADV_DONTFORK || advice == MADV_DOFORK;
}

// i386 and 32-bit Arm share most numbers.
INLINE u32 compat_name(u32 number, u32 shmdt, u32 madvise, u32 io_destroy, u32 exit_group,
                       u32 execveat) {
    switch (number) {
    case 91:
        return PM_CALL_MUNMAP;
    case 125:
        return PM_CALL_MPROTECT;
    case 163:
        return PM_CALL_MREMAP;
    case 45:
        return PM_CALL_BRK;
    case 192:
        return PM_CALL_MMAP;
    case 2:
    case 120:
    case CLONE3:
        return PM_CALL_CLONE;
    }
    if (number == 1 || number == 11 || number == exit_group || number == execveat)
        return PM_CALL_ENDING;
    if (number == shmdt - 1)
        return PM_CALL_SHMAT;
    if (number == shmdt)
        return PM_CALL_SHMDT;
    if (number == madvise)
        return PM_CALL_MADVISE;
    return number == io_destroy ? PM_CALL_IO_DESTROY : PM_CALL_OTHER;
}

// What a call returned, or 0 for an error. arm64 extends the sign of a 32-bit task's result.
INLINE u64 address_in(u64 result) {
    if (result > -4096ull)
        return 0;
    return result >> 63 ? (u32)result : result;
}

#if defined(TARGET_x86_64)

INLINE u32 read_call(u64 task, u64 regs, u64 *args) {
#define REGISTER(name) OWN(u64, regs, name)
    u64 di = REGISTER(AT_pt_regs_di);
    u64 si = REGISTER(AT_pt_regs_si);
    u64 dx = REGISTER(AT_pt_regs_dx);
    u32 number = REGISTER(AT_pt_regs_orig_ax);        // -1 in a page fault
    if (OWN(u32, task, AT_thread_info_status) & 2) {  // TS_COMPAT
        u32 a[5] = {REGISTER(AT_pt_regs_bx), REGISTER(AT_pt_regs_cx), dx, si, di};
        u32 name = compat_name(number, 398, 219, 246, 252, 358);
        if (number == 117 && (a[0] & 0xffff) == 22) {  // ipc(SHMDT, 0, 0, 0, address)
            name = PM_CALL_SHMDT;
            a[0] = a[4];
        }
        if (number == 117 && (a[0] & 0xffff) == 21)
            name = PM_CALL_SHMAT;
        if (number == 257) {  // remap_file_pages
            name = PM_CALL_MMAP;
            a[3] = MAP_FIXED;
        }
        if (number == 90) {  // the old mmap
            name = PM_CALL_MMAP;
            bpf_probe_read_user(a, sizeof a, (void *)(u64)a[0]);
        }
        for (int i = 0; i < 5; i++)
            args[i] = a[i];
        return name;
    }
    args[0] = di;
    args[1] = si;
    args[2] = dx;
    args[3] = REGISTER(AT_pt_regs_r10);
    args[4] = REGISTER(AT_pt_regs_r8);
    switch (number & ~0x40000000) {  // x32
    case 9:
        return PM_CALL_MMAP;
    case 216:  // remap_file_pages
        args[3] = MAP_FIXED;
        return PM_CALL_MMAP;
    case 11:
        return PM_CALL_MUNMAP;
    case 10:
    case 329:  // pkey_mprotect
        return PM_CALL_MPROTECT;
    case 25:
        return PM_CALL_MREMAP;
    case 12:
        return PM_CALL_BRK;
    case 30:
        return PM_CALL_SHMAT;
    case 67:
        return PM_CALL_SHMDT;
    case 28:
        return PM_CALL_MADVISE;
    case 207:
        return PM_CALL_IO_DESTROY;
    case 59:
    case 60:
    case 231:
    case 322:
        return PM_CALL_ENDING;
    case 56:
    case 57:
    case CLONE3:
        return PM_CALL_CLONE;
    }
    return PM_CALL_OTHER;
}

#elif defined(TARGET_aarch64)

INLINE u32 read_call(u64 task, u64 regs, u64 *args) {
    u32 number = half(regs + AT_pt_regs_syscallno);  // -1 in a page fault
    bpf_probe_read_kernel(args, 5 * sizeof(u64), (void *)(regs + AT_pt_regs_regs));
    args[0] = word(regs + AT_pt_regs_orig_x0) & ~(0xffull << 56);  // less the pointer's tag
    if (word(regs + AT_pt_regs_pstate) & 0x10) {                   // PSR_MODE32_BIT
        for (int i = 0; i < 5; i++)
            args[i] = (u32)args[i];
        if (number == 253) {  // remap_file_pages
            args[3] = MAP_FIXED;
            return PM_CALL_MMAP;
        }
        return compat_name(number, 306, 220, 244, 248, 387);
    }
    switch (number) {
    case 222:
        return PM_CALL_MMAP;
    case 234:  // remap_file_pages
        args[3] = MAP_FIXED;
        return PM_CALL_MMAP;
    case 215:
        return PM_CALL_MUNMAP;
    case 226:
    case 288:  // pkey_mprotect
        return PM_CALL_MPROTECT;
    case 216:
        return PM_CALL_MREMAP;
    case 214:
        return PM_CALL_BRK;
    case 196:
        return PM_CALL_SHMAT;
    case 197:
        return PM_CALL_SHMDT;
    case 233:
        return PM_CALL_MADVISE;
    case 1:
        return PM_CALL_IO_DESTROY;
    case 93:
    case 94:
    case 221:
    case 281:
        return PM_CALL_ENDING;
    case 220:
    case CLONE3:
        return PM_CALL_CLONE;
    }
    return PM_CALL_OTHER;
}

#endif
