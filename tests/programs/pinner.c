// Pins 64 KiB for io_uring, which counts as its user's locked memory. It fails if that is refused.
#include <linux/io_uring.h>
#include <stdio.h>
#include <sys/syscall.h>
#include <sys/uio.h>
#include <unistd.h>

int main(void) {
    char memory[64 << 10];
    struct io_uring_params parameters = {0};
    struct iovec buffer = {memory, sizeof memory};
    long ring = syscall(SYS_io_uring_setup, 1, &parameters);
    if (ring >= 0 && !syscall(SYS_io_uring_register, ring, IORING_REGISTER_BUFFERS, &buffer, 1)) return 0;
    perror("io_uring");
    return 1;
}
