// Keeps starting threads, each of which starts the next and burns 5 ms. Ends with its input.
#include <pthread.h>
#include <stdio.h>
#include <time.h>
#include <unistd.h>

static void *live(void *unused) {
    pthread_t next;
    usleep(15000);
    pthread_create(&next, NULL, live, NULL);
    pthread_detach(next);
    usleep(300000);
    struct timespec t;
    do {
        for (volatile int i = 0; i < 20000; i++) continue;
        clock_gettime(CLOCK_THREAD_CPUTIME_ID, &t);
    } while (t.tv_nsec < 5000000);
    return unused;
}

static void *rest(void *unused) { return pause(), unused; }

int main(void) {
    pthread_t thread;
    for (int i = 0; i < 500; i++) pthread_create(&thread, NULL, rest, NULL);  // to make attaching slow
    pthread_create(&thread, NULL, live, NULL);
    return getchar() != EOF;
}
