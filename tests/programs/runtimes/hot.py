import time


def hot_function():
    pass


# Python's only generated code is a few instructions for each call, so this does little but call.
until = time.monotonic() + 2
while time.monotonic() < until:
    for _ in range(10_000):
        hot_function()
