"""Installs the package under systemd. test_service.py goes on in the next boot."""

import os
from pathlib import Path

from harness import ROOT, output
from vm.service import assert_recording, burnt, gaps, show

UNITS = Path("/etc/systemd/system")


def install():
    """Installs the package, without its dependencies.

    The guest's files were only unpacked, so dpkg knows of none that the package depends on.
    """
    Path("/var/lib/dpkg/status").touch()
    (package,) = Path("/srv/package").glob("*.deb")
    settings = os.environ | {"PATH": "/usr/sbin:/usr/bin", "PYTHONPATH": ""}
    return output("dpkg", "--force-depends", "--install", package, timeout=400, env=settings)


def test_it_takes_over_a_running_service_from_opt():
    """The paranoid level is lowered for the install alone. The next boot needs CAP_SYS_ADMIN."""
    output("sysctl", "kernel.perf_event_paranoid=2")
    for name in ("perfmapd.service", "perfmapd.socket"):
        text = (ROOT / "systemd" / name).read_text()
        (UNITS / name).write_text(text.replace("=/usr/bin/", "=/opt/perfmapd/bin/"))
    floor = UNITS / "perfmapd.service.d/memory-floor.conf"
    output("install", "-D", "-m644", ROOT / "systemd" / floor.name, floor)
    output("systemctl", "enable", "--now", "perfmapd", timeout=400)
    counts = assert_recording("older")
    floor.unlink()  # for the package to bring
    assert "taken over" in install()
    assert (show("ActiveState"), show("UnitFileState")) == ("active", "enabled")
    assert "/usr/bin/perfmapd" in Path(f"/proc/{show('MainPID')}/cmdline").read_text()
    assert (gaps(), burnt("older")) == (["stopped"], counts)


def test_an_upgrade_restarts_it_and_continues_the_recording():
    pid = show("MainPID")
    install()
    assert (show("ActiveState"), show("MainPID") != pid) == ("active", True)
    assert (gaps(), bool(burnt("older"))) == (["stopped", "stopped"], True)
    assert show("ActiveState", "perfmapd-push") == "inactive"
