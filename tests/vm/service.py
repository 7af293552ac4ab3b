"""Asks systemd, and the service, from inside a guest."""

import time
from pathlib import Path

import pytest

from harness import output
from perfmapd.locations import SOCKET
from vm.guest import PROGRAMS, SHARES, ask, split_shares, status_of

BEFORE_REBOOT = Path("/var/before-reboot.json")


def show(name, unit="perfmapd.service"):
    time.sleep(0.2)  # a test that asked in a loop would keep a CPU from the service
    return output("systemctl", "show", "--value", "--property", name, unit).strip()


def gaps():
    return [gap["cause"] for gap in status_of(SOCKET)["gaps"]]


def burn(unit):
    """Runs as nobody, in a unit of its own. Returns the samples in each of its three functions."""
    flags = "--quiet", "--uid=nobody", "--property=Type=oneshot", f"--unit={unit}"
    ask(SOCKET, "ps")  # a tracker that is behind at its start would find the unit's cgroup gone
    output("systemd-run", *flags, PROGRAMS / "split", 4, 10)
    return burnt(unit)


def burnt(unit):
    rows = ask(SOCKET, "report", unit=unit)
    return {row["symbol"]: row["self"] for row in rows if row["symbol"] in SHARES}


def assert_recording(unit):
    counts = burn(unit)
    assert sum(counts.values()) > 200
    assert split_shares(counts.items()) == pytest.approx(SHARES, abs=0.1)
    status = status_of(SOCKET)
    assert (status["recording"], status["unmap_hook"]) == (True, "lock")
    return counts
