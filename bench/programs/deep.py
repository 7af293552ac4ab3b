"""Works 50 frames deep. For each number of seconds that it reads, prints a step's µs."""

import sys
import time

DEPTH = 50
STEPS = 1000


def serve() -> None:
    for order in sys.stdin:
        began, rounds = time.perf_counter(), 0
        until = began + float(order.split()[-1])
        while (now := time.perf_counter()) < until:
            total = 0
            for number in range(STEPS):
                total += number
            rounds += 1
        print(1e6 * (now - began) / (rounds * STEPS), flush=True)


# Each level is a function of its own, since a reader may save work on one that repeats.
LEVELS = [f"def level_{n}(): level_{n + 1}()" for n in range(DEPTH - 3)]
exec("\n".join([*LEVELS, f"level_{DEPTH - 3} = serve", "level_0()"]))
