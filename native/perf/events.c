// Opens and controls perf events, and reaches BPF maps. Layouts come from the target's headers.
#include <linux/bpf.h>
#include <linux/perf_event.h>
#include <string.h>
#include <sys/ioctl.h>
#include <sys/syscall.h>
#include <unistd.h>

#include "base/checked.h"
#include "base/clock.h"
#include "perf/api.h"
#include "unwind/host.h"

#define FORMAT_LOST (1u << 4)             // PERF_FORMAT_LOST, which headers before Linux 6.0 lack
#define SAMPLE_DATA_PAGE_SIZE (1u << 22)  // likewise, before 5.11
#define ITER_CREATE 33                    // and before 5.8

static void set_stack(struct perf_event_attr *attr, const struct pm_event *event) {
    if (event->fields & PM_CALL_CHAIN)
        attr->sample_type |= PERF_SAMPLE_CALLCHAIN;
    if (event->fields & PM_STACK) {
        attr->sample_type |= PERF_SAMPLE_REGS_USER | PERF_SAMPLE_STACK_USER;
        attr->sample_regs_user = SAMPLED_REGISTERS;
        attr->sample_stack_user = event->stack_bytes;
    }
}

static void set_sampling(struct perf_event_attr *attr, const struct pm_event *event) {
    attr->type = event->type;
    attr->config = event->config[0];
    attr->config1 = event->config[1];
    attr->config2 = event->config[2];
    attr->precise_ip = event->precise & 3;
    attr->exclude_user = event->exclude_user;
    attr->freq = event->frequency != 0;
    attr->sample_period = event->frequency ? event->frequency : event->period;
    // Asked for its period, a software event ignores a fixed one and samples every occurrence.
    if (event->frequency)
        attr->sample_type |= PERF_SAMPLE_PERIOD;
    if (event->fields & PM_DATA) {
        attr->sample_type |= PERF_SAMPLE_ADDR | PERF_SAMPLE_REGS_USER;
        attr->sample_regs_user = SAMPLED_STACK_POINTER;
    }
    set_stack(attr, event);
    if (event->fields & PM_PHYSICAL)
        attr->sample_type |= PERF_SAMPLE_PHYS_ADDR;
    if (event->fields & PM_PAGE_SIZE)
        attr->sample_type |= SAMPLE_DATA_PAGE_SIZE;
    if (event->fields & PM_COST)
        attr->sample_type |= PERF_SAMPLE_WEIGHT | PERF_SAMPLE_DATA_SRC;
    attr->context_switch = (event->fields & PM_SWITCHES) != 0;
    // Newer kernels refuse an ordinary user any stack unless it leaves the kernel's part out.
    attr->exclude_callchain_kernel = event->exclude_kernel;
    // Some hardware PMUs refuse this flag. The drain skips their idle samples, which have pid 0.
    // A program must run for those too, or it would take them for dropped.
    attr->exclude_idle = event->type == PERF_TYPE_SOFTWARE && !(event->fields & PM_PROGRAM);
}

int pm_event_open(const struct pm_event *event, int pid, int cpu, bool cgroup, int leader_fd) {
    struct perf_event_attr attr = {
        .size = sizeof attr,
        .type = PERF_TYPE_SOFTWARE,
        .config = PERF_COUNT_SW_DUMMY,
        // parse.c relies on every event sharing these four.
        .sample_type = PERF_SAMPLE_IDENTIFIER | PERF_SAMPLE_IP | PERF_SAMPLE_TID | PERF_SAMPLE_TIME,
        .sample_id_all = 1,
        .use_clockid = 1,
        .clockid = CLOCK_MONOTONIC,
        .read_format = PERF_FORMAT_TOTAL_TIME_ENABLED | PERF_FORMAT_TOTAL_TIME_RUNNING |
                       (event->counts_lost ? FORMAT_LOST : 0),
        .disabled = event->disabled,
        .enable_on_exec = event->enable_on_exec,
        .inherit = event->inherit,
        .exclude_kernel = event->exclude_kernel,
        .exclude_hv = event->exclude_kernel,
        .exclude_guest = event->exclude_guest,
    };
    switch (event->role) {
    case PM_ROLE_RING:
        attr.watermark = 1;
        attr.wakeup_watermark = event->wakeup_bytes;
        attr.context_switch = !event->counts_lost;  // see Sampler.draw_out_losses
        break;
    case PM_ROLE_SAMPLES:
        set_sampling(&attr, event);
        break;
    case PM_ROLE_SWITCHES:
        // Each switch is the kernel's doing, so only who may sample that can have stacks.
        if (event->fields & PM_CALL_CHAIN) {
            attr.config = PERF_COUNT_SW_CONTEXT_SWITCHES;
            attr.sample_period = 1;
            set_stack(&attr, event);
        }
        attr.context_switch = 1;
        break;
    case PM_ROLE_MAPS:
        // mmap2 alone enables nothing, and an mprotect that removes exec needs mmap_data.
        attr.mmap = attr.mmap2 = attr.mmap_data = 1;
        attr.comm = attr.comm_exec = attr.task = 1;
        break;
    case PM_ROLE_KERNEL_SYMBOLS:
        attr.ksymbol = 1;
        break;
    case PM_ROLE_TRACEPOINT:
        attr.type = PERF_TYPE_TRACEPOINT;
        attr.config = event->config[0];
        attr.sample_type |= PERF_SAMPLE_RAW;
        attr.sample_period = 1;
        break;
    case PM_ROLE_PROBE:
    case PM_ROLE_WAKEUP:
    case PM_ROLE_MESSAGES:
    case PM_ROLE_STACKS:
        set_stack(&attr, event);
        attr.exclude_callchain_kernel = event->role == PM_ROLE_STACKS;
        attr.wakeup_events = event->role == PM_ROLE_WAKEUP;
        attr.config = PERF_COUNT_SW_BPF_OUTPUT;
        attr.sample_type |= PERF_SAMPLE_RAW;
        attr.sample_period = 1;
        break;
    }
    unsigned long flags = PERF_FLAG_FD_CLOEXEC | (cgroup ? PERF_FLAG_PID_CGROUP : 0);
    return checked(syscall(SYS_perf_event_open, &attr, pid, cpu, leader_fd, flags));
}

int pm_event_redirect(int fd, int ring_fd) {
    return checked(ioctl(fd, PERF_EVENT_IOC_SET_OUTPUT, ring_fd));
}

int pm_event_enable(int fd, bool on) {
    return checked(ioctl(fd, on ? PERF_EVENT_IOC_ENABLE : PERF_EVENT_IOC_DISABLE, 0));
}

int pm_event_id(int fd, uint64_t *id) {
    return checked(ioctl(fd, PERF_EVENT_IOC_ID, id));
}

int pm_event_filter(int fd, int program_fd) {
    return checked(ioctl(fd, PERF_EVENT_IOC_SET_BPF, program_fd));
}

static int map_call(int command, int map_fd, const void *key, const void *value) {
    union bpf_attr attr;
    memset(&attr, 0, sizeof attr);
    attr.map_fd = (uint32_t)map_fd;
    attr.key = (uintptr_t)key;
    attr.value = (uintptr_t)value;
    return checked(syscall(SYS_bpf, command, &attr, sizeof attr));
}

int pm_bpf_put(int map_fd, const void *key, const void *value) {
    return map_call(BPF_MAP_UPDATE_ELEM, map_fd, key, value);
}

int pm_bpf_delete(int map_fd, const void *key) {
    return map_call(BPF_MAP_DELETE_ELEM, map_fd, key, NULL);
}

int pm_bpf_set(int map_fd, uint32_t key, uint32_t value) {
    return pm_bpf_put(map_fd, &key, &value);
}

int pm_bpf_look_up(int map_fd, const void *key, void *value) {
    return map_call(BPF_MAP_LOOKUP_ELEM, map_fd, key, value);
}

int pm_bpf_get(int map_fd, uint32_t key, uint64_t *value) {
    return pm_bpf_look_up(map_fd, &key, value);
}

int pm_bpf_iterate(int link_fd) {
    uint32_t attr[] = {(uint32_t)link_fd, 0};
    return checked(syscall(SYS_bpf, ITER_CREATE, attr, sizeof attr));
}

static uint64_t counter(void) {
#if defined(__x86_64__)
    return __builtin_ia32_rdtsc();
#else
    uint64_t count;
    __asm__ volatile("isb; mrs %0, cntvct_el0" : "=r"(count));
    return count;
#endif
}

uint64_t pm_read_counter(uint64_t *count) {
    uint64_t narrowest = UINT64_MAX;
    uint64_t time_ns = 0;
    for (int i = 0; i < 8; i++) {  // some tries are interrupted
        uint64_t before_ns = now_ns();
        uint64_t reading = counter();
        uint64_t width = now_ns() - before_ns;
        if (width >= narrowest)
            continue;
        narrowest = width;
        *count = reading;
        time_ns = before_ns + width / 2;
    }
    return time_ns;
}
