// A library with one function, named with -DNAME=.
void NAME(long turns) {
    for (volatile long i = 0; i < turns; i++) continue;
}
