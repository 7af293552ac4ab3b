"""Calls in every way, as fast as it can. The line of each call says who is called there.

Usage: churn.py SECONDS
"""

import sys
import time


def first(_):
    return 1


def second(_):
    return 2


def numbers():
    yield first(0)  # calls first
    yield second(0)  # calls second


def letters():
    yield from numbers()  # calls numbers


class Point:
    def __init__(self):
        self.x = first(0)  # calls first

    @property
    def size(self):
        return second(0)  # calls second

    def __del__(self):
        pass


def fail():
    raise KeyError


def sorts():
    sorted("ab", key=first)  # calls first
    sum(letters())  # calls letters
    max("ab", key=second)  # calls second


def builds():
    point = Point()  # calls __init__
    point.size  # calls size  # noqa: B018
    del point  # calls __del__
    for _ in numbers():  # calls numbers
        pass


def raises():
    try:  # noqa: SIM105
        fail()  # calls fail
    except KeyError:
        pass


def main(until):
    while time.process_time() < until:
        for _ in range(1000):
            sorts()  # calls sorts
            builds()  # calls builds
            raises()  # calls raises


main(time.process_time() + float(sys.argv[1]))  # calls main
