"""Asks the kernel whether it would sample an event, and count it, by opening one."""

import errno
import os
import time
from collections.abc import Iterable
from contextlib import ExitStack
from dataclasses import replace
from typing import NamedTuple

from perfmapd.errors import is_out_of_descriptors
from perfmapd.native.syscalls import Attributes, open_event, read_event

_LONGEST_TRIAL_SECONDS = 0.05  # of CPU time: many turns, where events share the counters


class EventSource(NamedTuple):
    """One form of an event, and the CPUs on which it is opened."""

    event: str
    attributes: Attributes
    cpus: list[int]
    leader: Attributes | None = None  # of a group that it must be in
    is_unwound: bool = False
    is_filtered: bool = False  # it is opened on each CPU, and the probe picks the targets' samples


def refusal(attributes: Attributes, pid: int, cpu: int, leader: Attributes | None = None) -> int:
    """Returns the errno with which the kernel refuses the event, or 0."""
    try:
        with ExitStack() as opened:
            fd = -1
            for member in filter(None, (leader, attributes)):
                fd = open_event(replace(member, disabled=True), pid, cpu, leader_fd=fd)
                opened.callback(os.close, fd)
    except OSError as error:
        if is_out_of_descriptors(error):
            raise
        return error.errno or errno.EINVAL
    return 0


def first_accepted(
    forms: Iterable[Attributes], pid: int, cpu: int, leader: Attributes | None = None
) -> Attributes | None:
    for form in forms:
        # A guest's addresses would be taken for the host's. Some PMUs cannot leave them out.
        for attributes in (replace(form, exclude_guest=True), form):
            if not refusal(attributes, pid, cpu, leader):
                return attributes
    return None


def is_counting(source: EventSource) -> bool:
    """Tells whether a hardware event counts. Some hypervisors offer a PMU that never does."""
    usual_cpus = os.sched_getaffinity(0)
    if not (cpus := usual_cpus.intersection(source.cpus)):
        return True  # there is no trying it
    fd = open_event(replace(source.attributes, frequency=0, period=0, precise=0), 0, min(cpus))
    try:
        os.sched_setaffinity(0, [min(cpus)])
        deadline = time.thread_time() + _LONGEST_TRIAL_SECONDS
        while not read_event(fd).value:
            if time.thread_time() > deadline:
                return False
        return True
    finally:
        os.sched_setaffinity(0, usual_cpus)
        os.close(fd)
