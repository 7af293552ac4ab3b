"""Deadlocks two threads, prints its pid, and for each line of input has a third thread woken."""

import os
import sys
import threading
import time

first, second, bell = threading.Lock(), threading.Lock(), threading.Semaphore(0)
both = threading.Barrier(2)


class Account:
    def transfer(self, own, other):
        with own:
            both.wait()
            other.acquire()  # for ever


def pay():
    sorted([1], key=lambda _: Account().transfer(first, second))


def refund():
    Account().transfer(second, first)


def listen():
    while True:
        bell.acquire()


def ring():
    bell.release()
    time.sleep(0.05)


for target in (pay, refund, listen):
    threading.Thread(target=target, daemon=True).start()
time.sleep(0.2)
print(os.getpid(), flush=True)
for _ in sys.stdin:
    ring()
    print(0, flush=True)
