"""The socket speaks varlink, and says what the directory says."""

import json
import os
import socket
import stat
import sys
import threading
from datetime import UTC, datetime, timedelta

import pytest
import varlink
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

from harness import NO_PROBE, avoidable_notes, now, output, patched, perfmapctl, rows_of, wait_until
from perfmapd import Client


@pytest.fixture
def run(record, puppet):
    run = record(*NO_PROBE, "--freq", 4000, "--pid", puppet.pid).begun()
    puppet.do("burn", 200)
    return run


def questions(puppet):
    until = ("--until", moment := now())
    return [
        ("ps", *until),
        ("maps", puppet.pid, "--at", moment),
        ("resolve", puppet.pid, hex(puppet.do("address")), "0x10", "--at", moment, "--lines"),
        ("history", puppet.pid, *until),
        ("samples", *until, "--lines"),
        ("report", *until),
    ]


def test_live_and_offline_answers_are_the_same(run, puppet):
    asked = questions(puppet)
    live = [run.ask(*question) for question in asked]
    tables = [perfmapctl(*run.where(), *question).stdout for question in asked]
    assert all(live)
    run.stop()
    assert [run.ask(*question) for question in asked] == live
    assert [perfmapctl(*run.where(), *question).stdout for question in asked] == tables


def test_a_live_answer_holds_all_that_happened_before_the_query(run, puppet):
    with Client(run.socket) as client:
        for _ in range(20):
            child = puppet.do("child", 3)
            (row,) = client.ps(pids=[child])
            assert row["ended_ns"]
            assert row["samples"] > 0
            assert avoidable_notes(client) == []


def test_a_recorder_that_is_behind_says_up_to_when_its_answer_holds(record, puppet):
    slow = patched(
        "is_storm = lambda _, events: len(events) > 100",
        "before('tracker.tracker.Tracker.apply', lambda: time.sleep(3), is_storm)",
    )
    run = record(*NO_PROBE, "--pid", puppet.pid, prefix=slow).begun()
    with Client(run.socket) as client:
        puppet.do("storm", 500)
        assert client.maps(puppet.pid)
        assert "holds up to mono:" in client.notes[0]
        assert client.status()["map_events"] == 500


def test_the_socket_is_open_to_all_and_the_recording_to_none(run):
    assert stat.S_IMODE(run.socket.stat().st_mode) == 0o666
    paths = run.state, *run.state.rglob("*")
    not_private = {path.name for path in paths if path.stat().st_mode & 0o077}
    assert not_private <= {"format.json"}  # which holds only the format's number


def test_the_stock_client_can_introspect_and_call(run, puppet):
    cli, address = (sys.executable, "-m", "varlink.cli"), f"unix:{run.socket}"
    assert "io.perfmapd" in output(*cli, "info", address)
    assert "method Resolve" in output(*cli, "help", f"{address}/io.perfmapd")
    assert json.loads(output(*cli, "call", f"{address}/io.perfmapd.Status", "{}"))["recording"]
    with varlink.Client(address) as client, client.open("io.perfmapd") as service:
        batches = [reply["rows"] for reply in service.Samples(_more=True)]
        assert len(batches) > 1
        assert sum(map(len, batches)) <= len(service.Samples()["rows"])
        with pytest.raises(varlink.VarlinkError) as caught:
            service.Maps(4194303)
        assert caught.value.error() == "io.perfmapd.Failed"


def test_the_interface_describes_exactly_the_fields_that_are_sent(run, puppet):
    with varlink.Client(f"unix:{run.socket}") as client:
        members = client.get_interface("io.perfmapd").members
    assert set(members["Status"].out_type.fields) == set(run.status())
    kinds = ("Process", "Mapping", "Resolution", "Change", "Sample", "Function")
    for kind, question in zip(kinds, questions(puppet), strict=True):
        fields = list(members[kind].type.fields)
        last = {"Sample": "stack", "Function": "lost_share"}.get(kind, fields[-1])
        assert set(fields) == {*run.ask(*question)[0], *fields[fields.index(last) + 1 :]}
    with varlink.Client(f"unix:{run.socket}") as client, client.open("io.perfmapd") as service:
        slices = [row for reply in service.Profile(_more=True) for row in reply["rows"]]
        sent = {"Slice": slices[0], "Lifetime": service.Lifetimes()["rows"][0]}
    sent |= {"Thread": slices[0]["threads"][0], "Era": slices[0]["eras"][0]}
    sent["Lifetime"] |= dict.fromkeys(["begun_by", "ended_by"])  # this client drops what is null
    sent["Thread"] |= dict.fromkeys(["state", "unit", "container_id"])
    for kind, row in sent.items():
        assert set(members[kind].type.fields) == set(row)


def test_the_python_client_answers_and_raises_errors_that_give_the_cause(run, puppet):
    with Client(run.socket) as client:
        assert next(client.samples(comm="puppet"))["pid"] == puppet.pid  # and abandon the stream
        assert client.status()["recording"]
        assert client.report(since="-1h")[0]["symbol"] == "burn"
        assert client.resolve(puppet.pid, [puppet.do("address")])[0]["symbol"] == "burn"
        assert client.maps(puppet.pid) == run.ask("maps", puppet.pid)
        with pytest.raises(Client.Error, match="not in this recording"):
            client.maps(4194303)
        with pytest.raises(Client.Error, match="colour"):
            client.report(colour="red")
        run.stop()
        with pytest.raises(Client.Error, match="--state-dir"):
            client.status()


def test_clients_may_ask_at_once_and_a_silent_one_delays_nobody(run):
    answers = []

    def ask():
        with Client(run.socket) as client:
            answers.append(client.report()[0]["symbol"])

    with socket.socket(socket.AF_UNIX) as silent:
        silent.connect(str(run.socket))
        silent.sendall(b'{"method": "io.perfmapd.Samples", "more": true}\0')
        threads = [threading.Thread(target=ask) for _ in range(6)]
        for thread in threads:
            thread.start()
        for thread in threads:
            thread.join()
    assert answers == ["burn"] * 6


values = st.recursive(
    st.none()
    | st.booleans()
    | st.integers()
    | st.sampled_from(["-5m", "0x1", "x", "", "\ud800", "0001-01-01"]),
    st.lists,
    max_leaves=3,
)
names = st.sampled_from(["pid", "pids", "at", "since", "comm", "cgroup", "addresses", "interface"])
methods = [
    "io.perfmapd.Maps",
    "io.perfmapd.Resolve",
    "io.perfmapd.Ps",
    "io.perfmapd.Nope",
    "a.B",
    "",
]
calls = st.fixed_dictionaries(
    {
        "method": st.sampled_from(methods),
        "parameters": st.dictionaries(names, values, max_size=2) | values,
    }
)


@settings(max_examples=300, suppress_health_check=[HealthCheck.function_scoped_fixture])
@given(calls.map(lambda call: json.dumps(call).encode()) | st.binary(max_size=20))
def test_a_malformed_call_gets_a_typed_error_or_a_hang_up(run, message):
    with socket.socket(socket.AF_UNIX) as connection:
        connection.connect(str(run.socket))
        connection.sendall(message + b"\0")
        connection.shutdown(socket.SHUT_WR)
        reply = connection.makefile("rb").read()
    assert not reply or json.loads(reply[:-1]).keys() <= {"error", "parameters"}
    assert "Traceback" not in run.log
    assert run.process.poll() is None


def test_a_time_of_day_keeps_its_offset_across_a_change_of_daylight_saving(run):
    """The client's zone puts its clock forward just after the samples, and before the question."""
    sample = run.ask("samples")[-1]
    then = datetime.fromtimestamp(sample["wall_ns"] // 10**9 + 1, UTC)
    change = then + timedelta(seconds=1)
    day = change.timetuple().tm_yday - 1
    zone = f"AAA0BBB,{day}/{change:%H:%M:%S},{(day + 180) % 365}"
    wait_until(lambda: datetime.now(UTC) > change)
    question = *run.where(), "samples", "--json"
    for flag, is_there in (("--until", True), ("--since", False)):
        done = perfmapctl(*question, flag, f"{then:%H:%M:%S}", env=os.environ | {"TZ": zone})
        assert (sample in rows_of(done.stdout)) == is_there
