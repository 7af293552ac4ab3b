"""What is read from this machine's own /proc."""

import os
import subprocess

import pytest

from perfmapd.kernel import proc
from perfmapd.kernel.mount_table import device_in, mounts_of


@pytest.mark.parametrize("pid", [os.getpid(), 2**31 - 1, 10**17], ids=["own", "free", "huge"])
def test_a_pid_that_is_shown_or_is_nobodys_is_not_hidden(pid):
    assert not proc.is_hidden(pid)


def test_descendants_include_grandchildren():
    script = "exec 3<&0; cat <&3 & echo $!; wait"
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
    with subprocess.Popen(["sh", "-c", script], **pipes) as child:
        grandchild = int(child.stdout.readline())
        assert {child.pid, grandchild} <= set(proc.descendants(os.getpid()))
        assert proc.descendants(child.pid) == [grandchild]


def test_the_mount_table_gives_a_mounts_device_and_type():
    *_, mount = (mount for mount in mounts_of() if mount.point == b"/proc")
    assert (mount.device, mount.kind) == (device_in(os.stat("/proc")), b"proc")
