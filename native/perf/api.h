// What Python calls in perf/: opening and controlling perf events, and BPF maps.
#pragma once

#include <stdbool.h>
#include <stddef.h>
#include <stdint.h>

enum pm_role {
    PM_ROLE_RING,      // owns a ring and reports nothing
    PM_ROLE_SAMPLES,   // samples, LOST and THROTTLE
    PM_ROLE_MAPS,      // MMAP2, COMM, FORK, EXIT and LOST
    PM_ROLE_PROBE,     // carries the unmap probe's output
    PM_ROLE_WAKEUP,    // carries the probe's wakeup and cgroup-migration events
    PM_ROLE_MESSAGES,  // carries what a reader of a runtime's frames sends
    PM_ROLE_STACKS,    // carries the probe's stacks
    PM_ROLE_SWITCHES,  // reports a thread's switches, from which waits are worked out without BPF
    PM_ROLE_KERNEL_SYMBOLS,  // owns a ring, and reports KSYMBOL
    PM_ROLE_TRACEPOINT,      // samples each hit of the one in `config`, with its fields
};

// What an event's samples hold, beyond the thread, the time and the ip. These flags are never
// stored, and have 32 bits to grow into.
enum {
    PM_CALL_CHAIN = 1,
    PM_DATA = 2,  // the data address, and the user's stack pointer
    PM_PHYSICAL = 4,
    PM_PAGE_SIZE = 8,
    PM_COST = 16,       // latency, and where the data came from
    PM_MAJOR = 32,      // adds no field: the samples are of major faults
    PM_STACK = 64,      // the user's registers, and the top of its stack
    PM_FALLBACK = 128,  // adds no field: the call chains replace unwinding, and must be checked
    PM_SWITCHES = 256,  // adds no field: the event also reports context switches
    // Adds no field: a BPF program runs at each sample, and may precede it with messages.
    PM_PROGRAM = 512,
    PM_MESSAGES = 1024,  // they are those messages, and no samples
    PM_OF_WAITS = 2048,  // adds no field: its samples and switches are of PM_ROLE_SWITCHES
};

// What a ring holds. The probe's stacks have their own, so that a flood of them costs nothing else.
enum pm_ring { PM_RING_OF_MAP_EVENTS, PM_RING_OF_SAMPLES, PM_RING_OF_STACKS };

struct pm_event {
    enum pm_role role;
    uint32_t type;
    uint64_t config[3];
    uint64_t frequency, period;  // one of them is 0
    uint32_t wakeup_bytes, stack_bytes;
    uint32_t fields;
    uint8_t precise;
    bool exclude_user, exclude_kernel, exclude_guest;
    bool inherit, disabled, enable_on_exec, counts_lost;
};

// Opens an event, and returns its descriptor. With `cgroup`, `pid` is a descriptor of the cgroup's
// directory. `leader_fd` may be -1.
int pm_event_open(const struct pm_event *event, int pid, int cpu, bool cgroup, int leader_fd);
int pm_event_redirect(int fd, int ring_fd);
int pm_event_enable(int fd, bool on);
int pm_event_id(int fd, uint64_t *id);
// Makes the event write only the samples for which the BPF program returns non-zero.
int pm_event_filter(int fd, int program_fd);

bool pm_is_on_overlay(int fd);
// Gives the inode and the identity that a PM_MMAP of this file would have.
int pm_identify_by_mapping(int fd, uint64_t *inode, uint64_t *identity);

int pm_bpf_set(int map_fd, uint32_t key, uint32_t value);
int pm_bpf_put(int map_fd, const void *key, const void *value);
int pm_bpf_delete(int map_fd, const void *key);
int pm_bpf_look_up(int map_fd, const void *key, void *value);
// Returns a descriptor from which a BPF iterator's output can be read, once.
int pm_bpf_iterate(int link_fd);
int pm_bpf_get(int map_fd, uint32_t key, uint64_t *value);

// Returns a program's descriptor, and gives that of the map which it writes to.
int pm_describer_open(int *text_fd);
enum { PM_DESCRIPTION_SIZE = 640 };
int pm_describe_symbol(int program_fd, int text_fd, uint64_t address, char *text);

struct pm_quiet_rings;

struct pm_quiet_rings *pm_quiet_rings_new(void);
void pm_quiet_rings_free(struct pm_quiet_rings *rings);
int pm_quiet_rings_add(struct pm_quiet_rings *rings, int fd, size_t size);
// Returns the new records of all the rings. They last until the next call.
const void *pm_quiet_rings_take(struct pm_quiet_rings *rings, size_t *size, bool *has_lost);

// Reads the CPU's own counter, and returns CLOCK_MONOTONIC at that moment.
uint64_t pm_read_counter(uint64_t *count);

// What FORK records have said of a thread while events were being attached.
enum { PM_WAS_BORN = 1, PM_GAVE_BIRTH = 2 };

// The round of attaching of an event that belongs to a CPU, and not to a thread.
enum { PM_NO_ROUND = 255 };
