"""Asks the kernel whether it would sample an event, by opening one."""

import errno
import os
from collections.abc import Iterable
from contextlib import ExitStack
from dataclasses import replace
from typing import NamedTuple

from perfmapd.native.syscalls import Attributes, open_event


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
        if error.errno in (errno.EMFILE, errno.ENFILE):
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
