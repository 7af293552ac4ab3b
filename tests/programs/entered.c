// A library whose frame has a size of its own. Build it with -DROOM=…
static volatile long sink;

__attribute__((noipa)) void inner(void (*callee)(void)) {
    volatile char room[ROOM];
    room[0] = 1;
    callee();
    sink += room[0];
}

void enter(void (*callee)(void)) {
    inner(callee);
    sink++;
}
