"""An ordinary user is shown what they could have ptraced at the time, and nothing else."""

import json
import os
import re
import select
import shutil
import subprocess
import time
from array import array
from base64 import b64decode

import pytest

from harness import (
    NO_PROBE,
    PIPES,
    SHORT_SEGMENTS,
    Puppet,
    as_user,
    assert_refused,
    inside,
    kernel_map,
    now,
    our_map,
    output,
    rows_of,
    run,
)
from touching import Toucher
from viewing import get, serving

ANN, BOB, STAFF = 61001, 61002, 61100
SELECTIONS = (("ps",), ("samples",), ("shared",), ("pages",), ("report", "--by", "object"))
# Any but that of [vsyscall], which /proc shows to all, and the end of "every address".
KERNEL_ADDRESS = re.compile(r"0x(?!ffffffffff60[01]000|f{16})ffff[0-9a-f]{12}")


class Machine:
    """A recorder of one cgroup, and the users who have processes in it."""

    def __init__(self, recorder, cgroup, spawn, commands):
        self.recorder, self._cgroup, self._spawn = recorder, cgroup, spawn
        self._perfmapctl = commands / "perfmapctl", "--socket", recorder.socket

    def spawn(self, uid, *command):
        return self._spawn(*inside(self._cgroup, *as_user(uid, *command)), cwd="/", **PIPES)

    def start(self, uid, *command, kind=Puppet):
        return kind(self.spawn(uid, *command))

    def command(self, uid, *question, groups=()):
        return as_user(uid, *self._perfmapctl, *question, "--json", groups=groups)

    def ask(self, uid, *question, groups=()):
        return rows_of(output(*self.command(uid, *question, groups=groups), cwd="/"))

    def call(self, uid, method, parameters):
        code = (
            f"import json, perfmapd; client = perfmapd.Client('{self.recorder.socket}')\n"
            f"print(json.dumps(list(client._rows({method!r}, {parameters!r}))))"
        )
        python = self._perfmapctl[0].with_name("python")
        return json.loads(output(*as_user(uid, python, "-c", code), cwd="/"))

    def view(self, uid, *names):
        """Gives the text of some answers of a viewer that this user runs."""
        with serving("--no-open", prefix=as_user(uid, *self._perfmapctl), cwd="/") as url:
            question = json.dumps({"step_ns": 10**10})
            return "".join(get(url, f"/api/{name}", q=question)[1].decode() for name in names)

    def assert_hidden(self, uid, pid, *when):
        for question in (("maps", pid, *when), ("resolve", pid, "0x1000", *when)):
            assert_refused(run(*self.command(uid, *question), cwd="/"), 1, "not yours")

    def functions(self, uid, pid):
        return {row["symbol"] for row in self.ask(uid, "report", "--pid", pid)}


@pytest.fixture
def machine(cgroup, record, spawn, wheel_bin, open_folder):
    def machine(*arguments, **options):
        arguments = ("--cgroup", cgroup, "--freq", 999, "--access-group", STAFF, *arguments)
        return Machine(
            record(*arguments, folder=open_folder, **options).begun(), cgroup, spawn, wheel_bin
        )

    return machine


def privileged(program, folder, mode=0o4755):
    os.chmod(copy := shutil.copy(program, folder / f"privileged{mode:o}"), mode)
    return copy


def pids_in(rows):
    text = json.dumps(rows)
    lists = re.findall(r'"(?:pid|tid|pids|touched_by)": (\[[^\]]*\]|\d+)', text)
    return {int(pid) for found in lists for pid in re.findall(r"\d+", found)}


def test_the_viewer_and_annotate_show_only_ones_own_programs(machine, build, open_folder):
    machine, pids = machine(), {}
    for uid, name in ((ANN, "anns"), (BOB, "bobs")):
        puppet = machine.start(uid, shutil.copy(build("puppet.c"), open_folder / name), name * 2)
        puppet.do("burn", 100)
        pids[uid] = puppet.pid
    seen = machine.view(ANN, "load", "stacks") + json.dumps(machine.ask(ANN, "ps"))
    assert ("annsanns" in seen, "bobs" in seen, "kallsyms" in seen) == (True, False, False)
    assert "bobsbobs" in machine.view(0, "stacks")
    assert machine.ask(BOB, "annotate", "main")
    assert machine.ask(ANN, "annotate", "main", "--pid", pids[BOB]) == []
    for question in (("ps", "--comm", "bobz"), ("report", "--pid", pids[BOB])):
        assert "bobs" not in run(*machine.command(ANN, *question), cwd="/").stderr


def test_no_method_shows_another_users_process_or_a_kernel_or_physical_address(machine, build):
    machine = machine("--data")
    program = build("toucher.c", "-rdynamic")
    touchers = {uid: machine.start(uid, program, kind=Toucher) for uid in (ANN, BOB, 0)}
    anns_other = machine.start(ANN, program, kind=Toucher)
    for toucher in (*touchers.values(), anns_other):
        toucher.map(64 << 20, 0x8022)  # MAP_POPULATE, which is slow, and in the kernel
        toucher.poke(toucher.map(4096))
    ann, own = touchers[ANN].pid, {touchers[ANN].pid, anns_other.pid}

    answers = [machine.ask(ANN, *question) for question in SELECTIONS]
    assert [pids_in(rows) for rows in answers] == [own] * len(SELECTIONS)
    kernel = next(r["ip"] for r in machine.ask(0, "samples") if r["source"] == "kernel")
    answers += [
        machine.ask(ANN, *question)
        for question in (("report",), ("maps", ann), ("history", ann), ("status",))
    ]
    for method, more in (("Profile", {"samples": True, "addresses": True}), ("Lifetimes", {})):
        answers.append(rows := machine.call(ANN, method, more))
        assert pids_in(rows) == own
    records = b"".join(b64decode(row["records"]) for row in machine.call(ANN, "Rectangles", {}))
    assert set(array("I", records)[10::14]) == own
    words = array("Q", b"".join(b64decode(row["samples"]) for row in answers[-2]))
    assert words
    assert not any(word >> 63 for word in words)
    text = json.dumps(answers)
    assert not KERNEL_ADDRESS.search(text)
    assert not re.search(r'"physical": "|"source": "kernel"|kallsyms', text)
    in_kernel = [row for row in answers[1] if row["path"] == "[kernel]"]
    assert {(row["ip"], row["symbol"]) for row in in_kernel} == {(None, None)}
    assert all(row["stack"][1]["path"] != "[kernel]" for row in in_kernel if row["stack"][1:])
    (guess,) = machine.ask(ANN, "resolve", ann, kernel)
    assert (guess["mapped"], guess["symbol"]) == (False, None)
    frame = touchers[ANN].physical(touchers[ANN].poke(touchers[ANN].map(4096)))
    assert_refused(run(*machine.command(ANN, "pages", "--physical", frame)), 1, "root")
    assert our_map(machine.ask(ANN, "maps", ann)) == kernel_map(ann)

    for other in (touchers[BOB].pid, touchers[0].pid, 4194303):
        machine.assert_hidden(ANN, other)
        machine.assert_hidden(ANN, other, "--at", now())
        for command in ("history", "watch"):
            assert_refused(run(*machine.command(ANN, command, other)), 1, "not yours")
        for question in (*SELECTIONS, ("report",)):
            assert machine.ask(ANN, *question, "--pid", other) == []

    for uid, groups in ((0, ()), (BOB, (STAFF,)), (STAFF, ())):
        samples = machine.ask(uid, "samples", groups=groups)
        assert pids_in(samples) >= own | {touchers[BOB].pid, touchers[0].pid}
        assert any(row.get("physical") for row in samples)
        assert any(row["source"] == "kernel" for row in samples)


def test_the_state_directory_is_private_though_it_was_not(machine, wheel_bin, open_folder):
    (open_folder / "state").mkdir()
    state = machine(*NO_PROBE, umask=0).recorder.state
    done = run(*as_user(ANN, wheel_bin / "perfmapctl", "--state-dir", state, "ps"))
    assert_refused(done, 1, "permission denied")


@pytest.mark.parametrize("source", ["bcc", "procfs"])
def test_a_process_is_its_users_only_while_they_could_ptrace_it(
    machine, build, open_folder, source
):
    machine = machine("--unmap-source", source)
    for mode in (0o4755, 0o2755, 0o711):  # setuid, setgid, and unreadable
        puppet = machine.start(ANN, build("puppet.c"))
        machine.ask(ANN, "maps", puppet.pid)
        puppet.do("burn", 60)
        before, truth = now(), kernel_map(puppet.pid)
        assert "burn" in machine.functions(ANN, puppet.pid)
        puppet.do("exec", 0, 0, 0, 0, secret := privileged(build("puppet.c"), open_folder, mode))
        child = puppet.do("child", 60)
        puppet.do("threads", 1)
        puppet.do("finish", 60)
        assert run(*as_user(ANN, "cat", f"/proc/{puppet.pid}/maps")).returncode  # the kernel agrees

        for _ in ("alive", "dead"):
            machine.assert_hidden(ANN, puppet.pid)
            machine.assert_hidden(ANN, child)
            assert our_map(machine.ask(ANN, "maps", puppet.pid, "--at", before)) == truth
            asked = (("ps",), ("samples",), ("report",), ("shared",), ("history", puppet.pid))
            text = json.dumps([machine.ask(ANN, *question) for question in asked])
            assert not re.search("privileged|burn_in", text)
            puppet.quit()
            puppet.process.wait()
        assert str(secret) in json.dumps(machine.ask(0, "maps", puppet.pid))


def test_a_process_that_makes_itself_undumpable_or_has_a_capability_is_hidden(machine, build):
    machine = machine()
    agent = machine.start(ANN, build("puppet.c"))
    agent.do("dumpable", 0)
    agent.do("burn", 100)
    capable = machine.start(
        ANN, "--inh-caps=+net_raw", "--ambient-caps=+net_raw", build("puppet.c")
    )
    capable.do("burn", 100)
    agent.quit()  # before /proc has been read again
    agent.process.wait()
    for pid in (agent.pid, capable.pid):
        machine.assert_hidden(ANN, pid)
        assert "burn" not in machine.functions(ANN, pid)
        assert "burn" in machine.functions(0, pid)


def test_a_process_of_a_millisecond_is_its_users_whole(machine, build, spawn, cgroup):
    machine = machine()
    spawn(*inside(cgroup, "sleep", 99))  # the recording of an empty cgroup ends
    loop = "for i in $(seq 200); do /bin/true; done"
    for uid in (ANN, BOB):
        assert spawn(*inside(cgroup, *as_user(uid, "sh", "-c", loop)), cwd="/").wait() == 0
    brief = machine.ask(ANN, "ps", "--comm", "true")
    assert (len(brief), {row["uid"] for row in brief}) == (200, {ANN})
    for row in brief[::50]:
        for command in ("history", "maps"):
            assert machine.ask(ANN, command, row["pid"]) == machine.ask(0, command, row["pid"])


def test_a_users_process_is_theirs_across_segments_and_restarts(machine, build):
    first = machine(prefix=SHORT_SEGMENTS)
    puppet = first.start(ANN, build("puppet.c"))
    puppet.do("burn", 700)
    first.recorder.stop()
    second = machine()
    puppet.do("burn", 100)
    counts = [
        sum(row["symbol"] == "burn" for row in second.ask(uid, "samples")) for uid in (ANN, 0)
    ]
    assert counts[0] == counts[1] > 500


def test_watching_shows_a_users_own_changes_only(machine, build, spawn):
    machine = machine()
    ann, bob = (machine.start(uid, build("puppet.c")) for uid in (ANN, BOB))
    watcher = spawn(*machine.command(ANN, "watch"), stdout=subprocess.PIPE, text=True)
    while not select.select([watcher.stdout], [], [], 0.1)[0]:
        ann.do("storm", 1)
    addresses = []
    for _ in range(10):
        bob.do("storm", 5)
        addresses.append(hex(ann.do("mmap", 0, 4096, 1, 0)))
        time.sleep(0.05)
    machine.ask(ANN, "maps", ann.pid)
    ann.do("dumpable", 0)
    secret = hex(ann.do("mmap", 0, 1 << 20, 1, 0))
    machine.recorder.stop()
    rows = rows_of(watcher.stdout.read())
    assert pids_in(rows) == {ann.pid}
    assert {row["start"] for row in rows} >= set(addresses)
    assert secret not in {row["start"] for row in rows}


@pytest.mark.parametrize("hook", ["lock", "syscalls"])
def test_a_user_sees_their_short_processes_however_they_end(machine, hook):
    machine = machine(env=os.environ | {"PERFMAPD_PROBE_HOOK": hook})
    script = "/bin/true; env /bin/true; dash -c 'kill -9 $$'; /bin/echo; exit"
    machine.spawn(ANN, "bash", "-c", script).communicate()
    names = sorted(row["comm"] for row in machine.ask(ANN, "ps"))
    assert names == ["bash", "dash", "echo", "true", "true"]
