// A library that needs no relocation, with PADDING bytes of constants.
const char padding[PADDING] = {1};

static __attribute__((noinline)) void NAME(long turns) {
    while (turns--)
        __asm__ volatile("nop; nop; nop; nop");
}

void entry(long turns) {
    NAME(turns);
    __asm__ volatile("");
}
