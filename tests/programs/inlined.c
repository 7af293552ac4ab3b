// Spends its time in a function that is inlined into a local one.
#include <time.h>

static inline __attribute__((always_inline)) void innermost(void) {
    for (volatile int i = 0; i < 200000; i++) continue;  // line 5
}

static __attribute__((noipa)) void local(void) {
    innermost();  // line 9
}

int main(void) {
    while (clock() < CLOCKS_PER_SEC / 4) local();  // line 13
}
