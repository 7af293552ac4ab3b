#include "steps.h"

namespace {
inline __attribute__((always_inline)) long local(long count) {
    return churn(count) - scramble(count);
}
}  // namespace

__attribute__((noinline)) long second(long count) {
    if (count < 0)
        __builtin_abort();
    return local(count) + 1;
}
