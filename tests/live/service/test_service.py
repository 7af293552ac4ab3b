"""The units, and all that perfmapd does for systemd and for an operator."""

import os
import pty
import re
import shutil
import signal
import socket
import subprocess
import sys
import time
import urllib.request

import psutil
import pytest
from prometheus_client.parser import text_string_to_metric_families

import confined
from harness import (
    BIN,
    NO_PROBE,
    NOBODY,
    PROGRAMS,
    QUICK_STALLS,
    ROOT,
    Mailbox,
    as_user,
    assert_refused,
    avoidable_losses,
    free_port,
    in_own_pid_namespace,
    inside,
    output,
    patched,
    perfmapctl,
    perfmapd,
    require_program,
    require_root,
    rows_of,
    run,
    wait_until,
)
from perfmapd import Client

UNITS = ROOT / "systemd"
CONTAINER = "4f5e" * 16


def metrics(port):
    opener = urllib.request.build_opener(urllib.request.ProxyHandler({}))
    with opener.open(f"http://127.0.0.1:{port}/metrics", timeout=20) as response:
        families = text_string_to_metric_families(response.read().decode())
    return {(s.name, *s.labels.values()): s.value for family in families for s in family.samples}


def ports(recorder):
    listening = psutil.Process(recorder.process.pid).net_connections()
    return [tuple(found.laddr) for found in listening if found.status == psutil.CONN_LISTEN]


def rating_of(name, folder):
    """Verifies a unit, with the commands where they are now, and gives what systemd makes of it."""
    require_program("systemd-analyze")
    (unit := folder / name).write_text((UNITS / name).read_text().replace("/usr/bin", str(BIN)))
    socket_unit = shutil.copy(UNITS / "perfmapd.socket", folder)
    done = run("systemd-analyze", "verify", "--man=no", unit, socket_unit)
    assert (done.returncode, "perfmapd" in done.stdout + done.stderr) == (0, False), done.stderr
    text = output("systemd-analyze", "security", "--offline=true", unit)
    return float(re.search(r"exposure level for \S+ ([\d.]+)", text)[1]), text


@pytest.mark.parametrize("has_drop_in", [False, True])
def test_the_units_verify_and_are_rated_four_or_better(tmp_path, has_drop_in):
    if has_drop_in:
        (folder := tmp_path / "perfmapd.service.d").mkdir()
        shutil.copy(UNITS / "sys-admin.conf", folder)
    rating, text = rating_of("perfmapd.service", tmp_path)
    assert (rating <= 4.0, "Service has administrator privileges" in text) == (True, has_drop_in)
    assert rating_of("perfmapd-push.service", tmp_path)[0] <= 2.0


@pytest.mark.timeout(900)
@pytest.mark.parametrize("way", ["package", "opt"])
@pytest.mark.slow
def test_one_command_installs_and_starts_it(tmp_path, way):
    """All that it changes goes into overlays, in which systemctl only notes its calls."""
    require_root()
    require_program("apt-get")
    python = "/usr/bin/python3" if way == "opt" else ""
    script = f"""
        for folder in /etc /opt /usr /var; do
            mkdir -p upper$folder work$folder
            mount -t overlay none $folder \
                -o lowerdir=$folder,upperdir=$PWD/upper$folder,workdir=$PWD/work$folder
        done
        cat /etc/resolv.conf >resolv.conf && mount -t tmpfs none /run
        mkdir -p /run/systemd/system /run/systemd/resolve
        cp resolv.conf /run/systemd/resolve/stub-resolv.conf
        printf '#!/bin/sh\\necho "$@" >>%s/calls' $PWD >$(command -v systemctl)
        export PATH=/usr/local/bin:/usr/sbin:/usr/bin:/sbin:/bin
        export CFLAGS='-O0 -g0' DEB_BUILD_OPTIONS=noopt PIP_COMPILE=no
        PYTHON={python} {ROOT}/scripts/install >&2
        systemd-analyze verify --man=no perfmapd.socket perfmapd.service perfmapd-push.service
        getent group perfmapd >/dev/null
        command -v perfmapd >command
        perfmapd --state-dir state --socket socket --duration 0.2
        perfmapctl --state-dir state status --json
    """
    (status,) = rows_of(in_own_pid_namespace(script, tmp_path, timeout=880))
    assert status["unmap_source"] == "bcc"
    assert ("/usr/local/bin" in (tmp_path / "command").read_text()) == (way == "opt")
    *_, enabling, last = (line for line in (tmp_path / "calls").open() if "push" not in line)
    assert enabling == "enable --quiet perfmapd.service\n"
    assert last.endswith("start perfmapd.service\n")
    config = (tmp_path / "upper/etc/perfmapd/config.toml").read_text()
    assert '\naccess_group = "perfmapd"' in config


def test_a_confined_recorder_names_other_users_code_in_containers(build, open_folder):
    require_program("systemd-analyze")
    for name in ("plays.py", "stage.py"):
        shutil.copy(PROGRAMS / "jit" / name, open_folder)
    library = build("image.c", "-fPIC", "-shared", "-DNAME=alpha")
    shutil.copy(library, open_folder / "alpha.so")
    # It has its own pids, mounts and /tmp, and nothing of what it runs is there afterwards.
    (open_folder / "container").write_text("""
        umask 077
        mkdir /tmp/own && cd /tmp/own
        cp /mnt/*.py /mnt/alpha.so /mnt/split . && mv split deleted && ln -s . lld
        ./deleted 0.4 & sleep 0.1; rm deleted; wait
        for play in map_written_at_exit dump_of_code_that_moves image_copied_whole; do
            /usr/bin/python3 -S plays.py $play
        done
    """)
    shutil.copy(build("split.c"), open_folder)
    (writable := open_folder / "writable").mkdir()
    enter = " ".join(as_user(NOBODY, "sh", "-e", "/mnt/container"))
    script = f"""
        {sys.executable} {confined.__file__} {writable} \
            perfmapd --state-dir {writable}/state --socket {writable}/socket --freq 999 2>log &
        until [ -e writable/socket ]; do kill -0 $! || {{ cat log >&2; exit 1; }}; sleep 0.1; done
        grep CapEff /proc/$!/status >capabilities
        unshare --mount --pid --fork --mount-proc sh -ec \
            'mount --bind . /mnt; mount -t tmpfs none /tmp; {enter}' >truths
        for question in status report; do
            perfmapctl --socket {writable}/socket $question --json >$question
        done
        for pid in $(pgrep -f 'elf_worke[r]'); do stat -c %u /proc/$pid/task; done >worker
        kill $! && wait $!
    """
    in_own_pid_namespace(script, open_folder)
    status, report, truths = (
        rows_of((open_folder / name).read_text()) for name in ("status", "report", "truths")
    )
    held = int((open_folder / "capabilities").read_text().split()[1], 16)
    assert held.bit_count() == len(confined.settings()["CapabilityBoundingSet"])
    assert (status[0]["unmap_source"], avoidable_losses(status[0])) == ("bcc", 0)
    assert set((open_folder / "worker").read_text().split()) == {str(NOBODY)}
    named = {row["symbol"] for row in report if row["self"]}
    assert {"sixty", "inner", *(truth["name"] for truth in truths if truth["name"])} <= named
    assert any(row["symbol"] and row["path"] == "[kernel.kallsyms]" for row in report)
    assert not re.search("warning|error", (open_folder / "log").read_text())


@pytest.mark.parametrize("is_abstract", [False, True])
def test_systemd_is_told_of_readiness_life_and_stopping(record, puppet, tmp_path, is_abstract):
    address = f"@perfmapd-test-{os.getpid()}" if is_abstract else str(tmp_path / "notify")
    systemd = Mailbox(address)
    environment = os.environ | {"NOTIFY_SOCKET": address, "WATCHDOG_USEC": "300000"}
    recorder = record("--pid", puppet.pid, env=environment)
    assert systemd.until("READY=1") == []
    assert Client(recorder.socket).status()["recording"]
    systemd.until("STATUS=Recording pid")
    for _ in range(5):
        systemd.until("WATCHDOG=1")
    recorder.stop()
    systemd.until("STOPPING=1")
    systemd.socket.close()


def test_the_watchdog_starves_when_the_tracker_is_stuck(record, puppet, tmp_path):
    systemd = Mailbox(address := tmp_path / "notify")
    environment = os.environ | {"NOTIFY_SOCKET": str(address), "WATCHDOG_USEC": "300000"}
    trap = tmp_path / "trap"
    stuck = f"before('tracker.tracker.Tracker.apply', hang, lambda *_: os.path.exists('{trap}'))"
    recorder = record(
        *NO_PROBE, "--pid", puppet.pid, env=environment, prefix=patched(stuck, QUICK_STALLS)
    )
    systemd.until("WATCHDOG=1")
    trap.touch()
    puppet.do("storm", 5000)
    wait_until(lambda: "tracker" in recorder.status()["stalled_workers"])
    systemd.socket.settimeout(1.5)
    with pytest.raises(TimeoutError):  # noqa: PT012
        for _ in range(100):
            systemd.until("WATCHDOG=1")
    assert Client(recorder.socket).status()["recording"]
    recorder.kill()


def test_a_connection_starts_the_recorder_and_is_answered(spawn, puppet, tmp_path):
    require_program("systemd-socket-activate")
    systemd, path = Mailbox(address := tmp_path / "notify"), tmp_path / "socket"
    activator = (
        "systemd-socket-activate",
        "--listen",
        path,
        "--setenv",
        f"NOTIFY_SOCKET={address}",
    )
    recorder = (BIN / "perfmapd", *NO_PROBE, "--state-dir", tmp_path / "state", "--pid", puppet.pid)
    process = spawn(*activator, *recorder, stderr=subprocess.DEVNULL)
    wait_until(path.exists)
    assert not (tmp_path / "state").exists()
    (row,) = rows_of(output(BIN / "perfmapctl", "--socket", path, "ps", "--json"))
    assert row["pid"] == puppet.pid
    systemd.until("READY=1")
    process.terminate()
    assert (process.wait(20), path.exists()) == (0, True)


def test_systemds_socket_outlives_a_restart_and_reaches_no_command(spawn, puppet, tmp_path):
    with socket.socket(socket.AF_UNIX) as listening:
        listening.bind(str(path := tmp_path / "socket"))
        listening.listen()
        passing = ("sh", "-c", 'LISTEN_PID=$$ LISTEN_FDS=1 exec "$@" 3<&0 </dev/null', "-")
        recorder = (*passing, BIN / "perfmapd", *NO_PROBE, "--state-dir", tmp_path / "state")
        text = output(*recorder, "--", "sh", "-c", "env; ls -l /proc/$$/fd", stdin=listening)
        assert not re.search("LISTEN_|socket:", text)
        with Client(path) as client:
            spawn(*recorder, "--pid", puppet.pid, stdin=listening, stderr=subprocess.DEVNULL)
            assert len(client.status()["gaps"]) == 1
    with socket.create_server(("127.0.0.1", 0)) as tcp:
        assert_refused(run(*recorder, "--", "true", stdin=tcp), 1, "Unix socket")


def test_a_reload_applies_what_it_can_and_a_bad_one_changes_nothing(record, puppet, tmp_path):
    systemd, port = Mailbox(address := tmp_path / "notify"), free_port()
    (config := tmp_path / "config.toml").write_text('max_size = "100M"')
    environment = os.environ | {"NOTIFY_SOCKET": str(address)}
    recorder = record(*NO_PROBE, "--config", config, "--pid", puppet.pid, env=environment)
    systemd.until("READY=1")

    def reload(text):
        config.write_text(text)
        recorder.process.send_signal(signal.SIGHUP)
        systemd.until("RELOADING=1\nMONOTONIC_USEC=")
        systemd.until("READY=1")
        status = recorder.status()
        return status["max_size"] >> 20, status["max_age_ns"], ports(recorder)

    assert ports(recorder) == []
    changed = (200, 3600 * 10**9, [("127.0.0.1", port)])
    assert reload(f'max_size = "200M"\nmax_age = "1h"\nmetrics = {port}\nfreq = 5') == changed
    assert "restart perfmapd for the change to freq" in recorder.log
    for fault in ("max_size = ", 'access_group = "no such group"', 'metrics = "0.0.0.0:1"'):
        assert reload(fault) == changed
    assert recorder.log.count("the settings stay as they were") == 3
    assert reload('max_size = "50M"') == (50, None, [])
    assert recorder.stop().status()["gaps"] == []


def test_a_terminal_that_hangs_up_ends_the_run(record, puppet):
    master, terminal = pty.openpty()
    prefix = ("env", "--default-signal=HUP", "setsid", "--ctty", BIN / "perfmapd")  # undoes nohup
    recorder = record(*NO_PROBE, "--pid", puppet.pid, prefix=prefix, stdin=terminal).begun()
    os.close(terminal)
    recorder.status()
    os.close(master)
    assert not recorder.wait().status()["recording"]


def test_metrics_agree_with_status_whoever_else_is_connected(record, puppet):
    recorder = record(*NO_PROBE, "--metrics", port := free_port(), "--pid", puppet.pid).begun()
    puppet.do("burn", 300)
    status = recorder.status()
    silent = [socket.create_connection(("127.0.0.1", port)) for _ in range(40)]
    found = metrics(port)
    assert found["perfmapd_samples_total",] == status["samples"] > 20
    for name, field in ("lost", "lost_by_cause"), ("lost_java_stacks", "lost_java_stacks"):
        causes = {key[1] for key in found if key[0] == f"perfmapd_{name}_total"}
        assert causes == status[field].keys()
    assert 0 < found["perfmapd_disk_bytes",] < found["perfmapd_disk_limit_bytes",]
    assert found["perfmapd_cpu_seconds_total",] > 0 == found["perfmapd_paused",]
    assert found["perfmapd_lag_seconds",] >= 0
    assert_refused(perfmapd("--metrics", port, "--", "true"), 1, "in use", "--metrics")
    assert_refused(perfmapd("--metrics", "0.0.0.0:9", "--", "true"), 2, "loopback")
    for connection in silent:
        connection.close()


def test_under_the_journal_the_log_has_fields_and_priorities(tmp_path):
    require_root()
    journal = Mailbox(tmp_path / "socket")
    script = f"""
        mount -t tmpfs none /run && mkdir -p /run/systemd/journal
        mount --bind {tmp_path} /run/systemd/journal
        JOURNAL_STREAM=$(stat -L -c %d:%i /proc/self/fd/2) exec "$@"
    """
    under_journal = ("unshare", "--mount", "sh", "-ec", script, "-", BIN / "perfmapd", *NO_PROBE)
    done = run(*under_journal, "--state-dir", tmp_path / "a\nb", "--", "true")
    assert (done.returncode, done.stderr) == (0, "")
    journal.until("MESSAGE=recording the command true\nPRIORITY=6\nSYSLOG_IDENTIFIER=perfmapd\n")
    assert re.search(
        "\nPERFMAPD_SOCKET=.*\nPERFMAPD_READ\n.\0{7}perfmapctl", journal.last, re.DOTALL
    )
    assert run(*under_journal, "--pid", 4194303).returncode == 1
    journal.until("MESSAGE=there is no running process")
    assert "\nPRIORITY=3\n" in journal.last


def test_the_log_is_json_on_request_and_text_outside_the_journal(record):
    lines = rows_of(record(*NO_PROBE, "--log-format", "json", "--", "true").wait().log)
    assert all({"timestamp", "level", "message"} <= line.keys() for line in lines)
    assert lines[-1]["socket"].endswith("/socket")
    inherited = os.environ | {"JOURNAL_STREAM": "8:1"}
    assert record(*NO_PROBE, "--", "true", env=inherited).wait().log.startswith("perfmapd: ")


@pytest.mark.parametrize("source", ["bcc", "procfs"])
def test_processes_carry_their_unit_and_container(record, cgroup, spawn, build, puppet, source):
    service = cgroup / "system.slice/web@1.service"
    container = cgroup / f"machine.slice/libpod-{CONTAINER}.scope/container"
    for folder in (service, container):
        folder.mkdir(parents=True)
    (cgroup / "inner/cgroup.procs").write_text(str(puppet.pid))
    recorder = record("--unmap-source", source, "--cgroup", cgroup, "--freq", 499).begun()
    (service / "cgroup.procs").write_text(str(puppet.pid))
    time.sleep(0.3)
    puppet.do("burn", 600)
    contained = spawn(*inside(container, build("split.c"), 0.5))
    contained.wait()
    rows = {row["pid"]: (row["unit"], row["container_id"]) for row in recorder.ask("ps")}
    assert rows[puppet.pid] == ("web@1.service", None)
    assert rows[contained.pid] == (f"libpod-{CONTAINER}.scope", CONTAINER)
    for _ in ("live", "offline"):
        for unit in ("web@1", "web@1.service", "web@*", "system.slice"):
            assert recorder.shares("--unit", unit).keys() & {"burn", "sixty"} == {"burn"}
        for name in (CONTAINER, CONTAINER[:12], f"containerd://{CONTAINER}"):
            assert recorder.shares("--container", name).keys() & {"burn", "sixty"} == {"sixty"}
        assert recorder.ask("ps", "--unit", "web") == recorder.ask("ps", "--container", "5e") == []
        assert CONTAINER[:12] in perfmapctl(*recorder.where(), "ps").stdout
        recorder.stop()


def test_the_probe_knows_the_cgroup_of_a_process_that_is_gone_at_once(record, cgroup):
    units = [cgroup / f"job{number}.scope" for number in range(20)]
    for unit in units:
        unit.mkdir()
    script = 'for unit; do sh -c "echo \\$\\$ >$unit/cgroup.procs; exec /bin/true"; done'
    recorder = record("--unmap-source", "bcc", "--", "sh", "-c", script, "-", *units).wait()
    assert [row["unit"] for row in recorder.ask("ps", "--comm", "true")] == [u.name for u in units]
