"""The service that test_service.py installed, in the next boot."""

import json
from pathlib import Path

from harness import wait_until
from vm.service import BEFORE_REBOOT, assert_recording, burnt, gaps, show


def test_it_starts_with_the_machine_and_has_what_it_recorded():
    assert Path("/proc/sys/kernel/perf_event_paranoid").read_text() == "3\n"
    wait_until(lambda: show("ActiveState") == "active")
    assert show("NRestarts") == "0"
    gaps_before, counts = json.loads(BEFORE_REBOOT.read_text())
    assert gaps() == [*gaps_before, "rebooted"]
    assert burnt("last") == counts
    assert_recording("rebooted")
