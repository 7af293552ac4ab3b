// The types that Python exchanges with the unwinder. drain/api.h has the drain's calls.
#pragma once

#include <stdbool.h>
#include <stddef.h>
#include <stdint.h>

struct pm_stack_counts {
    uint64_t complete, truncated;
    uint64_t too_deep;  // among the truncated
    uint64_t fallback;  // they were not unwound, or not in time
};

enum { PM_MAX_RULES = 131072, PM_MAX_WAITING_BYTES = 33554432, PM_MAX_CODE = 8192 };

// Binaries go by numbers that the caller gives, from PM_FIRST_BINARY up.
enum { PM_UNSOUGHT, PM_NO_FILE, PM_FIRST_BINARY };
enum { PM_VDSO_INODE = 1 };  // on device 0

// An executable mapping.
struct pm_code {
    uint64_t start, end, offset, inode, mapped_ns;
    uint32_t device, binary;
    uint64_t path_crc;  // as in a FileId
};

// What the unwinder needs to know. With PM_UNSOUGHT it asks which binary the inode `key` held when
// it was mapped. Otherwise it asks for the rule at the site `key` of that binary, or with
// PM_NO_FILE, of the process whose pid is in `device`.
struct pm_rule_request {
    uint64_t key, mapped_ns;
    uint32_t device, binary;
    uint64_t path_crc;
};

// How many bytes around a site in generated code are read to make its rule.
enum { PM_CODE_BEFORE = 4096, PM_CODE_AFTER = 16384 };

// ---- Stacks that come from no ring (copied_stacks.c) ----

struct pm_copied_stacks;

struct pm_copied_stacks *pm_copied_stacks_new(bool is_arm64);
void pm_copied_stacks_free(struct pm_copied_stacks *stacks);
// Returns the callers and the ending, which last until the next call. Their size is 0 if a rule is
// awaited. `code` is sorted. `registers` go by their DWARF numbers, and the pc is the 33rd.
const void *pm_copied_stacks_walk(struct pm_copied_stacks *stacks, struct pm_code *code,
                                  size_t code_count, const uint64_t *registers,
                                  const uint8_t *stack, size_t stack_size, bool is_cut,
                                  size_t *size);
// As pm_drain_take_requests and pm_drain_tell_rules.
size_t pm_copied_stacks_take_requests(struct pm_copied_stacks *stacks, struct pm_rule_request *to,
                                      size_t room);
void pm_copied_stacks_tell_rules(struct pm_copied_stacks *stacks,
                                 const struct pm_rule_request *requests, size_t count,
                                 const uint8_t *rules, size_t size);
