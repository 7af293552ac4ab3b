// Does everything to its address space that a process can, at random. Usage: chaos SEED
//
// Each line of input is "run OPERATIONS THREADS", or "exec SEED" to be done by a new thread. It
// answers with its pid when it, and each child that it has kept, is quiet again.
//
// It harms only addresses that were free when it started, and maps nothing of its own after that.
#define _GNU_SOURCE
#include <fcntl.h>
#include <malloc.h>
#include <pthread.h>
#include <sched.h>
#include <signal.h>
#include <stdint.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>
#include <sys/shm.h>
#include <sys/syscall.h>
#include <sys/wait.h>
#include <unistd.h>

#define SYS_MSEAL 462
#define THREADS 8
#define SLOTS 16
#define HUGE (2ul << 20)
#define ARENA 0x30000000ul  // where all threads fight over a few pages
#define ARENA_PAGES 192
#define HUGE_ARENA 0x31000000ul
#define ANON (MAP_PRIVATE | MAP_ANONYMOUS)

typedef unsigned long word;

struct actor {
    uint64_t state;
    long operations;
    pid_t children[2];
    int ready[2];  // a pipe
    char stack[1 << 18] __attribute__((aligned(4096))), child_stacks[2][1 << 16];
};

static struct actor actors[THREADS];
static volatile struct { word start, size; } loose[SLOTS];  // where the kernel chose to put things
static word page, heap_floor, stack_top;
static int files[3];
static char *program, are_forks_held;

static word below(struct actor *a, word limit) {
    a->state ^= a->state << 13, a->state ^= a->state >> 7, a->state ^= a->state << 17;
    return (word)(a->state >> 11) % limit;
}

static int one_in(struct actor *a, word n) { return !below(a, n); }
static word pages(struct actor *a) { return (1 + below(a, one_in(a, 8) ? 24 : 6)) * page; }
static word ragged(struct actor *a, word size) { return one_in(a, 4) ? size - below(a, page) : size; }
static word in_arena(struct actor *a) { return ARENA + below(a, ARENA_PAGES) * page; }
static word in_huge_arena(struct actor *a) { return HUGE_ARENA + below(a, 8) * HUGE; }
static int is_in_huge_arena(word address) { return address - HUGE_ARENA < 16 * HUGE; }
static int perms(struct actor *a) { return (int[]){0, 1, 3, 3, 3, 5, 7}[below(a, 7)]; }

// The kernel's own call, since libc's may refuse or drop an argument.
static word remap(word start, word size, word new_size, word flags, word to) {
    return (word)syscall(SYS_mremap, start, size, new_size, flags, to);
}

static void keep(struct actor *a, word start, word size) {
    if (start == (word)MAP_FAILED || (start >= ARENA && start < HUGE_ARENA + 16 * HUGE)) return;
    word slot = below(a, SLOTS);
    static volatile char busy;
    while (__atomic_test_and_set(&busy, __ATOMIC_ACQUIRE)) if (one_in(a, 1000)) return;  // or it died in a fork
    word old_start = loose[slot].start, old_size = loose[slot].size;
    loose[slot].start = start, loose[slot].size = size;
    __atomic_clear(&busy, __ATOMIC_RELEASE);
    if (old_size) munmap((void *)old_start, old_size);
}

// A range that may be harmed.
static word victim(struct actor *a, word *size) {
    *size = pages(a);
    if (one_in(a, 12)) return heap_floor + below(a, 32) * page;
    if (one_in(a, 12)) return *size = one_in(a, 3) ? *size : HUGE, in_huge_arena(a) + one_in(a, 4) * page;
    word slot = below(a, SLOTS), start = loose[slot].start, whole = loose[slot].size;
    if (!one_in(a, 4) || !whole || start != loose[slot].start) return in_arena(a);
    word skipped = one_in(a, 2) ? 0 : below(a, whole / page) * page;
    if (*size > whole - skipped || one_in(a, 2)) *size = whole - skipped;
    return start + skipped;
}

static void map(struct actor *a) {
    word at = in_arena(a), size = pages(a), offset = 0;
    int flags = (int[]){MAP_FIXED, MAP_FIXED, MAP_FIXED, MAP_FIXED_NOREPLACE, 0}[below(a, 5)], fd = -1;
    if (!flags && one_in(a, 2)) at = 0, size = one_in(a, 10) ? HUGE : size;
    if (one_in(a, 3)) {
        fd = files[below(a, 3)], offset = below(a, 8) * page;
        flags |= fd == files[2] || one_in(a, 2) ? MAP_SHARED : MAP_PRIVATE;
    } else {
        flags |= one_in(a, 8) ? MAP_SHARED | MAP_ANONYMOUS : ANON;
    }
    if (one_in(a, 4)) flags |= MAP_POPULATE;  // memory that has been used merges less readily
    keep(a, (word)mmap((void *)at, ragged(a, size), perms(a), flags, fd, (off_t)offset), size);
}

// With no huge pages set aside, one that reserves them fails, after it has cleared the way.
static void map_huge(struct actor *a) {
    int flags = ANON | MAP_FIXED | (one_in(a, 4) ? 0 : MAP_HUGETLB) | (one_in(a, 4) ? 0 : MAP_NORESERVE);
    mmap((void *)in_huge_arena(a), one_in(a, 3) ? page : (1 + below(a, 2)) * HUGE, perms(a), flags, -1, 0);
}

static void unmap(struct actor *a) {
    word size, start = victim(a, &size);
    if (one_in(a, 20)) munmap((void *)(start + below(a, 2)), (word[]){0, -page, -1ul}[below(a, 3)]);
    else munmap((void *)(start + one_in(a, 20)), ragged(a, size));
}

static void protect(struct actor *a) {
    word size, start = victim(a, &size);
    mprotect((void *)start, ragged(a, size), perms(a));
}

static void move(struct actor *a) {
    word size, start = victim(a, &size), new_size = one_in(a, 3) ? size : pages(a), to = in_arena(a);
    if (is_in_huge_arena(start)) to = in_huge_arena(a);
    else if (one_in(a, 2)) size = page;  // likelier to lie in one mapping
    word flags = MREMAP_MAYMOVE | (one_in(a, 2) ? MREMAP_FIXED : 0);
    switch (below(a, 10)) {
    case 0: flags = 0; break;
    case 1: flags |= MREMAP_DONTUNMAP, new_size = size; break;
    case 2: size = 0; break;  // another view, if it is shared
    case 3: flags = MREMAP_MAYMOVE, new_size = one_in(a, 3) ? HUGE : 4 * new_size; break;
    case 4: if (one_in(a, 3)) flags = below(a, 9), to += one_in(a, 2); break;
    }
    // Which of a heap grown past its break is called the heap hangs on splits that nobody can see.
    if (start - heap_floor < 64 * page && new_size > size) flags |= MREMAP_FIXED;
    word result = remap(start, ragged(a, size), ragged(a, new_size), flags, to);
    if (result != (word)MAP_FAILED && is_in_huge_arena(start) && !is_in_huge_arena(result)) {
        if (munmap((void *)result, new_size)) munmap((void *)result, (new_size + HUGE - 1) & -HUGE);
    } else if (result != start) keep(a, result, new_size);
    else if (new_size > size && (start < ARENA || start > HUGE_ARENA)) keep(a, start + size, new_size - size);
}

// As in malloc, no fork meets a brk. The child would get one's mappings and the other's break.
static void hold_forks(void) {
    while (__atomic_test_and_set(&are_forks_held, __ATOMIC_ACQUIRE)) sched_yield();
}

static void allow_forks(void) { __atomic_clear(&are_forks_held, __ATOMIC_RELEASE); }

static void move_break(struct actor *a) {
    hold_forks();
    // Never to a page's edge, where /proc before Linux 6.7 calls the next mapping [heap] too.
    syscall(SYS_brk, heap_floor + (below(a, 48 * page) | 1));
    allow_forks();
}

static void attach(struct actor *a) {
    word size = pages(a);
    int id = shmget(IPC_PRIVATE, ragged(a, size), IPC_CREAT | 0700);
    for (int views = 1 + one_in(a, 3); views--;) {
        word at = one_in(a, 3) ? 0 : in_arena(a);
        keep(a, (word)shmat(id, (void *)at, (at && one_in(a, 2) ? SHM_REMAP : 0) | one_in(a, 3) * SHM_RDONLY), size);
        if (at && one_in(a, 2)) {
            one_in(a, 2) ? munmap((void *)(at + below(a, 3) * page), page) : mprotect((void *)(at + page), page, 0);
            shmdt((void *)at);
        }
    }
    shmctl(id, IPC_RMID, NULL);
}

static void detach(struct actor *a) { shmdt((void *)(one_in(a, 2) ? loose[below(a, SLOTS)].start : in_arena(a))); }

static void advise(struct actor *a) {
    word size, start = victim(a, &size);
    int advice = (int[]){MADV_DONTFORK, MADV_DONTFORK, MADV_DOFORK, MADV_DONTDUMP, MADV_DODUMP, MADV_DONTNEED}[below(a, 6)];
    // Advice that is refused leaves a child's map in doubt: a test of its own.
    int may_be_sealed = start < ARENA + ARENA_PAGES * page && start + size > ARENA + (ARENA_PAGES - 8) * page;
    // Huge pages cannot be split, and Linux 7.3 does not give them back to children.
    int is_unfit_for_huge = is_in_huge_arena(start) && (size != HUGE || start % HUGE || advice == MADV_DOFORK);
    if (!may_be_sealed && !is_unfit_for_huge) madvise((void *)start, ragged(a, size), advice);
}

static void use_aio(void) {
    word ring = 0;
    if (!syscall(SYS_io_setup, 8, &ring)) syscall(SYS_io_destroy, ring);
}

static void seal(word at) {
    mmap((void *)at, page, PROT_READ, ANON | MAP_FIXED, -1, 0);
    syscall(SYS_MSEAL, at, page, 0);
}

static void rarity(struct actor *a) {
    if (one_in(a, 40)) seal(ARENA + (ARENA_PAGES - 1 - 7 * below(a, 2)) * page);
    else if (one_in(a, 40)) use_aio();
    else if (one_in(a, 2)) syscall(SYS_remap_file_pages, in_arena(a), page, 0, below(a, 4), 0);
    else mprotect((void *)(stack_top - (40 + below(a, 20)) * page), pages(a), one_in(a, 2) ? 3 : 7);
}

static __attribute__((noinline)) void grow_stack(struct actor *a) {
    if (a != actors) return;
    static word depth = 64;
    depth += depth < 1500 ? below(a, 4) : 0;
    volatile char *room = __builtin_alloca(depth * 4096);
    room[0] = 0;
}

static void change(struct actor *a) {
    static void (*const table[])(struct actor *) = {
        map, map, map, map, map, map, unmap, unmap, unmap, protect, protect, protect,
        move, move, move, move, move, map_huge, move_break, attach, detach, advise, rarity,
    };
    table[below(a, sizeof table / sizeof *table)](a);
}

static void rest(int ready) {
    if (write(ready, "", 1) != 1) _exit(1);
    for (pid_t parent = getppid(); getppid() == parent;) sleep(1);
    _exit(0);
}

static int be_a_child(void *actor) {
    struct actor *a = actor;
    for (int i = 0; i < 5; i++) change(a);
    rest(a->ready[1]);
    return 0;
}

static int be_a_copy(void *actor) { return allow_forks(), be_a_child(actor); }

static int be_a_vfork_child(void *actor) {
    struct actor *a = actor;
    char ready[16];
    for (int i = 0; i < 5; i++) change(a);
    snprintf(ready, sizeof ready, "%d", a->ready[1]);
    return execl(program, program, "rest", ready, NULL);
}

static void end_child(pid_t *child) {
    if (*child > 0) kill(*child, SIGKILL), waitpid(*child, NULL, 0);
    *child = 0;
}

static void have_child(struct actor *a) {
    word slot = below(a, 2), kind = below(a, 4);
    end_child(&a->children[slot]);
    int flags = SIGCHLD | (kind < 2 ? CLONE_VM : 0) | (kind ? 0 : CLONE_VFORK);
    char *stack = a->child_stacks[slot] + sizeof a->child_stacks[slot], byte;
    if (kind > 1) hold_forks();
    a->children[slot] = clone(kind > 1 ? be_a_copy : kind ? be_a_child : be_a_vfork_child, stack, flags, a);
    if (kind > 1) allow_forks();
    if (a->children[slot] < 0 || read(a->ready[0], &byte, 1) != 1) abort();
}

static void *act(void *actor) {
    for (struct actor *a = actor; a->operations > 0; a->operations--) {
        if (one_in(a, 250)) have_child(a);
        else if (one_in(a, 100)) grow_stack(a);
        else change(a);
    }
    return NULL;
}

static void start_thread(pthread_t *thread, struct actor *a, void *(*work)(void *), void *argument) {
    pthread_attr_t attributes;
    pthread_attr_init(&attributes);
    pthread_attr_setstack(&attributes, a->stack, sizeof a->stack);
    if (pthread_create(thread, &attributes, work, argument)) abort();
}

static void run(long operations, int count) {
    pthread_t threads[THREADS];
    for (int i = 0; i < count; i++) actors[i].operations = operations / count;
    for (int i = 1; i < count; i++) start_thread(&threads[i], &actors[i], act, &actors[i]);
    act(actors);
    for (int i = 1; i < count; i++) pthread_join(threads[i], NULL);
}

static void end_children(void) {
    for (int i = 0; i < 2 * THREADS; i++) end_child(&actors[i / 2].children[i % 2]);
}

static void *start_over(void *seed) { return execl(program, program, seed, NULL), NULL; }

int main(int argc, char **argv) {
    if (argc == 3) rest(atoi(argv[2]));
    char line[64], seed[32];
    program = argv[0], page = (word)getpagesize(), stack_top = (word)line & -page;
    unshare(CLONE_NEWIPC);  // if we may: then no segment can outlive us
    files[0] = open(program, O_RDONLY | O_CLOEXEC);
    files[1] = memfd_create("chaos", MFD_CLOEXEC);
    files[2] = open("/dev/zero", O_RDWR | O_CLOEXEC);
    if (ftruncate(files[1], 1 << 20)) abort();
    for (int i = 0; i < THREADS; i++) {
        actors[i].state = (strtoull(argv[1], NULL, 10) * THREADS + (unsigned)i + 1) * 0x9e3779b97f4a7c15;
        if (pipe(actors[i].ready)) abort();
    }
    // malloc gets all the heap that it will need now, and the rest is ours.
    mallopt(M_TRIM_THRESHOLD, 1 << 30);
    void *volatile first = malloc(64 << 10);
    free(first);
    heap_floor = ((word)sbrk(0) + page) & -page;
    grow_stack(actors);
    for (;;) {
        ssize_t size = snprintf(line, sizeof line, "%d\n", getpid());
        if (write(1, line, (size_t)size) != size || (size = read(0, line, sizeof line - 1)) <= 0) break;
        line[size] = 0;
        long operations;
        int threads;
        if (sscanf(line, "run %ld %d", &operations, &threads) == 2) {
            run(operations, threads);
        } else if (sscanf(line, "exec %31s", seed) == 1) {
            pthread_t thread;
            end_children();
            start_thread(&thread, &actors[1], start_over, seed);
            pause();
        }
    }
    end_children();
    return 0;
}
