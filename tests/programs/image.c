// A library with an exported function, named with -DNAME=, and a local one.
// -DPADDING= surrounds them with that many bytes of text.
#define QUOTE(text) #text
#define SPELL(text) QUOTE(text)
#ifdef PADDING
#define PAD __asm__(".text; .fill " SPELL(PADDING) ", 1, 0xcc");
#else
#define PAD
#endif

PAD

void NAME(long n) {
    while (n--) __asm__ volatile("");
}

__attribute__((used, noinline, aligned(64))) static void inner(long n) {
    while (n--) __asm__ volatile("nop");
}

PAD
