// Spends a number of seconds in a BPF map's system calls, where the kernel runs no BPF program for a
// sample. Then it prints its CPU time.
#include <linux/bpf.h>
#include <stdint.h>
#include <stdio.h>
#include <stdlib.h>
#include <sys/syscall.h>
#include <time.h>
#include <unistd.h>

static double seconds(void) {
    return (double)clock() / CLOCKS_PER_SEC;
}

int main(int count, char **arguments) {
    static char value[32768];
    static uint32_t key;
    static union bpf_attr map, element;
    map.map_type = BPF_MAP_TYPE_HASH;
    map.key_size = sizeof key;
    map.value_size = sizeof value;
    map.max_entries = 1;
    element.map_fd = (uint32_t)syscall(SYS_bpf, BPF_MAP_CREATE, &map, sizeof map);
    element.key = (uintptr_t)&key;
    element.value = (uintptr_t)value;
    while (count == 2 && seconds() < atof(arguments[1]))
        for (int i = 0; i < 1000; i++)
            if (syscall(SYS_bpf, BPF_MAP_UPDATE_ELEM, &element, sizeof element))
                return 1;
    printf("%f\n", seconds());
}
