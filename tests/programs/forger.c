// Spins with a chain of frame pointers that imitates Python's frames, as perfmapd stores them.
#include <stdint.h>
#include <time.h>

enum { RUNTIME_MARKER = -4020, LINE_BITS = 24, FRAMES = 100 };

static __attribute__((noinline)) void spin(void) {
    uint64_t records[FRAMES][2];
    for (uint64_t i = 0; i < FRAMES; i++) {
        records[i][0] = i + 1 < FRAMES ? (uint64_t)records[i + 1] : 0;
        records[i][1] = i ? i << LINE_BITS : (uint64_t)RUNTIME_MARKER;
    }
    volatile uint64_t *own = __builtin_frame_address(0);
    uint64_t outer = own[0];
    own[0] = (uint64_t)records;
    __asm__ volatile("" ::"r"(records) : "memory");
    for (volatile int i = 0; i < 1000000; i++)
        continue;
    own[0] = outer;
}

int main(void) {
    while (clock() < CLOCKS_PER_SEC / 5)
        spin();
}
