// Calls whatever function each line of its input names, its own or libc's, and answers with the
// result. An argument is a decimal number or a word. Build it with -rdynamic.
#define _GNU_SOURCE
#include <dlfcn.h>
#include <pthread.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/wait.h>
#include <unistd.h>

#define BIG (1 << 18)
#define OWN __attribute__((noipa))

char filled_table[BIG] = {1}, empty_table[BIG];
const char constant_table[BIG] = {1};
static char hidden_table[BIG];

OWN long pid(void) { return getpid(); }
OWN long poke(char *at) { return *(volatile char *)at = 1; }
OWN long peek(char *at) { return *(volatile char *)at; }
OWN long middle_of(const char *name) { return (long)(strcmp(name, "hidden_table") ? dlsym(NULL, name) : hidden_table) + BIG / 2; }

OWN long poke_stack(void) {
    char room[BIG];
    volatile long middle = (long)room + BIG / 2;
    return poke((char *)middle), middle;
}

static void *stay(void *at) {
    *(volatile long *)at = poke_stack();
    for (;;) pause();
}

OWN long poke_thread_stack(void) {
    static volatile long at;
    pthread_t thread;
    at = 0;
    pthread_create(&thread, NULL, stay, (void *)&at);
    while (!at) usleep(1000);
    return at;
}

// The child answers with its pid, and takes over the input until it exits.
OWN long descend(void) { return fork() ? wait(NULL) : getpid(); }

// A child that only holds on to its copy of memory, for as long as its parent lives.
OWN long beget(void) {
    pid_t parent = getpid();
    if (fork()) return 0;
    while (getppid() == parent) usleep(10000);
    _exit(0);
}

int main(void) {
    for (char line[8192]; fgets(line, sizeof line, stdin); fflush(stdout)) {
        long (*function)(long, long, long, long, long, long) = dlsym(NULL, strtok(line, " \n")), a[6] = {0};
        char *word, *end;
        for (int i = 0; i < 6 && (word = strtok(NULL, " \n")); i++)
            if (a[i] = strtol(word, &end, 10), *end) a[i] = (long)word;
        printf("%ld\n", function(a[0], a[1], a[2], a[3], a[4], a[5]));
    }
}
