// It needs no C++ library, of which there may be none for 32 bits.
extern "C" int puts(const char *);

#include "steps.h"

volatile long sink;
long second(long count);

namespace shop {
struct Cart {
    long items;
    __attribute__((always_inline)) long total() const { return churn(items) + 1; }
};

__attribute__((noinline)) long checkout(long count) {
    auto twice = [](long n) __attribute__((always_inline)) { return Cart{n}.total() * 2; };
    if (count < 0)
        __builtin_abort();
    return twice(count);
}
}  // namespace shop

int main(int count, char **words) {
    long turns = count > 1 ? 1L << (words[1][0] - 'A') : 1;
    return puts(shop::checkout(turns) + second(turns) ? "" : "0") < 0;
}
