// The main of a program whose argument names one of its cases. test_native.py finds each CASE.
#pragma once

#include <stdint.h>
#include <stdio.h>
#include <string.h>

#ifndef SLOWNESS  // of an emulator, under which the longest case takes fewer turns
#define SLOWNESS 1
#endif

struct test_case {
    const char *name;
    void (*run)(void);
};

#define CASE(name) \
    { #name, name }

#define MAIN(set_up, tear_down, ...)                                            \
    int main(int argc, char **argv) {                                           \
        static const struct test_case cases[] = {__VA_ARGS__};                  \
        for (size_t i = 0; argc > 1 && i < sizeof cases / sizeof *cases; i++) { \
            if (strcmp(argv[1], cases[i].name))                                 \
                continue;                                                       \
            set_up;                                                             \
            cases[i].run();                                                     \
            tear_down;                                                          \
            return puts("ok") < 0;                                              \
        }                                                                       \
        return 2;                                                               \
    }

static inline uint64_t random_word(void) {
    static uint64_t state = 88172645463325252ull;
    state ^= state << 13;
    state ^= state >> 7;
    state ^= state << 17;
    return state;
}

static inline uint64_t below(uint64_t limit) {
    return random_word() % limit;
}
