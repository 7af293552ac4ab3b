// SPDX-License-Identifier: Apache-2.0 OR GPL-2.0-only
//
// Arithmetic with few branches, since each one multiplies the verifier's work.
#pragma once

#define INLINE static inline __attribute__((always_inline))
#ifdef __clang__
// Unrolled, loops would double the time that bcc takes, and the recorder is waiting.
#define ROLLED _Pragma("clang loop unroll(disable)")
#define UNROLLED _Pragma("unroll")
#else
#define ROLLED
#define UNROLLED
#endif

#define MIXER 0x9e3779b97f4a7c15ull

// Keeps the compiler from turning arithmetic back into a branch.
INLINE u64 opaque(u64 value) {
    __asm__("" : "+r"(value));
    return value;
}

// Compares with no branch, and gives 1 or 0. The two must be less than 2 to the 63 apart.
INLINE u64 is_less(u64 one, u64 other) {
    return opaque(opaque(one - other) >> 63);
}

INLINE u64 mix(u64 hash, u64 value) {
    return __builtin_bswap64((hash ^ value) * MIXER);
}

// How long it is until a debt will have been paid off.
INLINE u64 debt_of(u64 paid_ns, u64 now) {
    return is_less(now, paid_ns) * (paid_ns - now);
}
