// An i386 program with no libc: maps three pages, unmaps the middle one, says so and waits.
static long call(long number, long a, long b, long c) {
    __asm__ volatile("int $0x80" : "+a"(number) : "b"(a), "c"(b), "d"(c) : "memory");
    return number;
}

void _start(void) {
    long mmap_arguments[] = {0, 3 * 4096, 1, 0x22, -1, 0}, byte = '!';
    call(91, call(90, (long)mmap_arguments, 0, 0) + 4096, 4096, 0);
    call(4, 1, (long)&byte, 1);
    call(3, 0, (long)&byte, 1);
    call(1, 0, 0, 0);
}
