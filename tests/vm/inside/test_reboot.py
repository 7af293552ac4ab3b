"""The service in the boot after that of test_service.py, with its pusher, and then its removal."""

import json
from pathlib import Path

from backends import Backend
from harness import output, wait_until
from vm.guest import ask
from vm.service import BEFORE_REBOOT, SOCKET, assert_recording, burnt, gaps, show


def test_it_starts_with_the_machine_and_has_what_it_recorded():
    assert Path("/proc/sys/kernel/perf_event_paranoid").read_text() == "3\n"
    wait_until(lambda: show("ActiveState") == "active")
    assert show("NRestarts") == "0"
    gaps_before, counts = json.loads(BEFORE_REBOOT.read_text())
    assert gaps() == [*gaps_before, "rebooted"]
    assert burnt("last") == counts
    assert_recording("rebooted")


def test_the_hardened_pusher_sends_every_users_samples_with_its_credentials():
    (headers := Path("/etc/perfmapd/push-headers")).touch(0o600)
    headers.write_text("Authorization: Bearer s3cret")
    (row, *_) = ask(SOCKET, "report", unit="rebooted")
    with Backend() as backend:
        flags = f"--to {backend.url} --format otlp --since -2m --interval 20s"
        Path("/etc/perfmapd/push.env").write_text(f'PUSH_ARGUMENTS="{flags}"')
        output("systemctl", "enable", "--now", "perfmapd-push")

        def has_all():
            assert show("ActiveState", "perfmapd-push") == "active"
            own = (s.value for s in backend.samples() if s.labels["service.name"] == "rebooted")
            return sum(own) == row["event_period"]

        wait_until(has_all)
        assert backend.calls[0][1]["Authorization"] == "Bearer s3cret"
    assert "s3cret" not in output("journalctl", "--unit", "perfmapd-push")


def test_removal_keeps_the_recording_and_a_purge_deletes_it():
    output("dpkg", "--remove", "perfmapd")
    for unit in ("perfmapd.service", "perfmapd.socket", "perfmapd-push.service"):
        assert show("ActiveState", unit) == "inactive"
    assert any(Path("/var/lib/perfmapd/segments").iterdir())
    output("dpkg", "--purge", "perfmapd")
    assert output("find", "/etc", "/usr", "/var", "-name", "perfmap*") == ""
