// Inlined functions, several deep, for two units to share.
extern volatile long sink;

static inline __attribute__((always_inline)) long scramble(long x) {
    sink = x;
    return x * 31 + sink;
}

static inline __attribute__((always_inline)) long churn(long count) {
    long x = 1;
    for (long i = 0; i < count; i++) {
        x = scramble(x);
        if (__builtin_expect(x == 77, 0))
            x = scramble(x + count);
    }
    return x;
}
