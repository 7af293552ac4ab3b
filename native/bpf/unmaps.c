// SPDX-License-Identifier: Apache-2.0 OR GPL-2.0-only
//
// Reports the system calls that take memory away, of which perf_event says nothing.
//
// A call is stamped when it has won the mmap write lock. Stamped at entry or exit, it could be
// ordered wrongly against another thread's mmap of the same range.
//
// bcc compiles this with no kernel headers. The loader defines:
//   AT_<struct>_<member>  offsets, from the running kernel's BTF
//   PID_NAMESPACE         the inode of the recorder's pid namespace, unless it is the initial one
//   FOLLOW_PIDS           when only the processes in `targets` are wanted

#define BPF_LICENSE GPL

// The same values as PM_MUNMAP and its neighbours in perfmapd.h.
enum { MUNMAP = 8, MREMAP, BRK, SHMDT };

struct call {
    u32 kind;
    u32 args[10];  // five u64, split because perf aligns raw data to four bytes only
};

BPF_PERF_OUTPUT(calls);
BPF_HASH(targets, u32, u32, 32768);
BPF_ARRAY(unfollowed, u64, 1);  // processes for which `targets` had no room

static u64 word(u64 address) {
    u64 value = 0;
    bpf_probe_read_kernel(&value, sizeof value, (void *)address);
    return value;
}

static u32 half(u64 address) {
    u32 value = 0;
    bpf_probe_read_kernel(&value, sizeof value, (void *)address);
    return value;
}

// The task's process id as the recorder sees it, or 0 for a task outside its namespace.
static u32 process_id(u64 task) {
#ifdef PID_NAMESPACE
    u64 pid = word(word(task + AT_task_struct_group_leader) + AT_task_struct_thread_pid);
    u32 deepest = half(pid + AT_pid_level);
    for (u32 level = 1; level <= 32 && level <= deepest; level++) {
        u64 upid = pid + AT_pid_numbers + level * 2 * sizeof(u64);
        u64 namespace = word(upid + AT_upid_ns);
        if (half(namespace + AT_pid_namespace_ns + AT_ns_common_inum) == PID_NAMESPACE)
            return half(upid + AT_upid_nr);
    }
    return 0;
#else
    return half(task + AT_task_struct_tgid);
#endif
}

static int is_wanted(u64 task) {
    u32 pid = process_id(task);
#ifdef FOLLOW_PIDS
    return targets.lookup(&pid) != 0;
#else
    return pid != 0;
#endif
}

// i386 and 32-bit Arm share these numbers, but for shmdt.
static u32 compat_kind(u32 number, u32 shmdt) {
    return number == 91 ? MUNMAP : number == 163 ? MREMAP : number == 45 ? BRK : number == shmdt ? SHMDT : 0;
}

#if defined(TARGET_x86_64)

static u32 read_call(u64 task, u64 regs, u64 *args) {
    u32 number = half(regs + AT_pt_regs_orig_ax);  // -1 in a page fault
    if (half(task + AT_thread_info_status) & 2) {  // TS_COMPAT
        args[0] = half(regs + AT_pt_regs_bx);
        args[1] = half(regs + AT_pt_regs_cx);
        args[2] = half(regs + AT_pt_regs_dx);
        args[3] = half(regs + AT_pt_regs_si);
        args[4] = half(regs + AT_pt_regs_di);
        if (number == 117 && (args[0] & 0xffff) == 22) {  // ipc(SHMDT, 0, 0, 0, address)
            args[0] = args[4];
            return SHMDT;
        }
        return compat_kind(number, 398);
    }
    number &= ~0x40000000;  // x32
    u32 kind = number == 11 ? MUNMAP : number == 25 ? MREMAP : number == 12 ? BRK : number == 67 ? SHMDT : 0;
    if (!kind) return 0;
    args[0] = word(regs + AT_pt_regs_di);
    args[1] = word(regs + AT_pt_regs_si);
    if (kind == MREMAP) {
        args[2] = word(regs + AT_pt_regs_dx);
        args[3] = word(regs + AT_pt_regs_r10);
        args[4] = word(regs + AT_pt_regs_r8);
    }
    return kind;
}

#elif defined(TARGET_aarch64)

static u32 read_call(u64 task, u64 regs, u64 *args) {
    u32 number = half(regs + AT_pt_regs_syscallno);  // -1 in a page fault
    int compat = word(regs + AT_pt_regs_pstate) & 0x10;  // PSR_MODE32_BIT
    u32 kind = compat ? compat_kind(number, 306)
        : number == 215 ? MUNMAP : number == 216 ? MREMAP : number == 214 ? BRK : number == 197 ? SHMDT : 0;
    if (!kind) return 0;
    u64 width = compat ? 0xffffffff : ~0ull;
    args[0] = word(regs + AT_pt_regs_orig_x0) & width & ~(0xffull << 56);  // less the pointer's tag
    for (int i = 1; i < 5; i++) args[i] = word(regs + AT_pt_regs_regs + i * sizeof(u64)) & width;
    return kind;
}

#endif

static int report(void *ctx, u64 mm) {
    void *current = (void *)bpf_get_current_task_btf();
    u64 task = bpf_get_current_task();
    u64 args[5] = {};
    struct call call = {read_call(task, bpf_task_pt_regs(current), args)};
    // A task killed on its way out of munmap locks its old mm with the call still in its registers.
    if (!call.kind || word(task + AT_task_struct_mm) != mm || !is_wanted(task)) return 0;
    if (call.kind == BRK && !args[0]) return 0;  // only asks where the break is
    __builtin_memcpy(call.args, args, sizeof args);
    calls.perf_submit(ctx, &call, sizeof call);
    return 0;
}

// mmap_lock_acquire_returned(mm, memcg_path, write, success). Newer kernels have no memcg_path,
// and refuse to attach a program that reads a fourth argument.
int locked_4(struct bpf_raw_tracepoint_args *ctx) {
    return (u8)ctx->args[2] && (u8)ctx->args[3] ? report(ctx, ctx->args[0]) : 0;
}

int locked_3(struct bpf_raw_tracepoint_args *ctx) {
    return (u8)ctx->args[1] && (u8)ctx->args[2] ? report(ctx, ctx->args[0]) : 0;
}

#ifdef FOLLOW_PIDS

// sched_process_fork(parent, child), before the child first runs.
int forked(struct bpf_raw_tracepoint_args *ctx) {
    if (!is_wanted(ctx->args[0])) return 0;
    u32 child = process_id(ctx->args[1]), yes = 1, first = 0;
    if (targets.update(&child, &yes)) {
        u64 *count = unfollowed.lookup(&first);
        if (count) __sync_fetch_and_add(count, 1);
    }
    return 0;
}

// sched_process_exit(task), for each thread.
int exited(struct bpf_raw_tracepoint_args *ctx) {
    u64 task = ctx->args[0];
    if (half(word(task + AT_task_struct_signal) + AT_signal_struct_live)) return 0;
    u32 pid = process_id(task);
    targets.delete(&pid);
    return 0;
}

#endif
