// The types that Python exchanges with the unwinder. drain/api.h has the calls.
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
