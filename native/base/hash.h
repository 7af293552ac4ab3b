// Hashes a number for the tables that are indexed by one.
#pragma once

#include <stdint.h>

// Multiplies by 2^64 over the golden ratio. Every bit of the key bears on the top bits of that.
static inline uint64_t fibonacci_hash(uint64_t key) {
    return key * 0x9e3779b97f4a7c15;
}
