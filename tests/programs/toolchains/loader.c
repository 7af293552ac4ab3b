// Runs a library that lies inside another file, as Android's loader does.
// Usage: loader file|memfd|deleted PATH OFFSET ENTRY [OFFSET ENTRY ...]
#define _GNU_SOURCE
#include <assert.h>
#include <elf.h>
#include <fcntl.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>
#include <sys/sendfile.h>
#include <unistd.h>

static char *load(int fd, long offset) {
    long page = getpagesize();
    char *base = mmap(NULL, 16 << 20, PROT_NONE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
    Elf64_Ehdr header;
    assert(pread(fd, &header, sizeof header, offset) == sizeof header);
    for (int i = 0; i < header.e_phnum; i++) {
        Elf64_Phdr part;
        assert(pread(fd, &part, sizeof part, offset + header.e_phoff + i * sizeof part) > 0);
        int protection = PROT_READ | (part.p_flags & PF_X ? PROT_EXEC : 0);
        if (part.p_type == PT_LOAD)
            mmap(base + (part.p_vaddr & -page), part.p_filesz + part.p_vaddr % page, protection,
                 MAP_PRIVATE | MAP_FIXED, fd, offset + (part.p_offset & -page));
    }
    return base;
}

int main(int count, char **words) {
    int fd = open(words[2], O_RDONLY);
    if (!strcmp(words[1], "deleted"))
        unlink(words[2]);
    if (!strcmp(words[1], "memfd")) {
        int original = fd;
        fd = memfd_create("archive", 0);
        sendfile(fd, original, NULL, 1 << 30);
    }
    for (int i = 3; i < count; i += 2) {
        void (*entry)(long) = (void (*)(long))(load(fd, atol(words[i])) + atol(words[i + 1]));
        entry(20000000);
        usleep(300000);  // it is found meanwhile
        entry(300000000);
    }
    return 0;
}
