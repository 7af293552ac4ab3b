"""No client can have more than its share, or hold up the recorder or another client."""

import json
import os
import select
import socket
import time
from contextlib import ExitStack, contextmanager

import psutil
import pytest

from harness import (
    NO_PROBE,
    NOBODY,
    avoidable_losses,
    avoidable_notes,
    patched,
    require_root,
    wait_until,
)
from perfmapd import Client

STATUS = b'{"method": "io.perfmapd.Status"}\0'
SAMPLES = b'{"method": "io.perfmapd.Samples", "more": true}\0'
IMPATIENT = patched(
    "replace('service.varlink.IDLE_SECONDS', 0.5)", "replace('service.server.STALL_SECONDS', 1)"
)


@pytest.fixture
def start(record, puppet, open_folder):
    def start(call_graph="fp", **options):
        flags = *NO_PROBE, "--freq", 9000, "--call-graph", call_graph
        run = record(*flags, "--pid", puppet.pid, folder=open_folder, **options)
        run.begun()
        puppet.do("burn", 500)
        return run

    return start


@contextmanager
def acting_as(uid):
    require_root()
    os.seteuid(uid)
    try:
        yield
    finally:
        os.seteuid(0)


def connect(run):
    connection = socket.socket(socket.AF_UNIX)
    connection.connect(str(run.socket))
    connection.settimeout(20)
    return connection


def reply_on(connection):
    text = b""
    while not text.endswith(b"\0"):
        chunk = connection.recv(1 << 16)
        assert chunk
        text += chunk
    return json.loads(text[:-1])


def limit_met(connection):
    reply = reply_on(connection)
    assert reply["error"] == "io.perfmapd.Refused"
    assert "\n" in reply["parameters"]["message"]
    return reply["parameters"]["limit"]


def workers(run):
    children = psutil.Process(run.process.pid).children()
    return [child for child in children if "perfmapd.service.query_worker" in child.cmdline()]


def test_a_call_that_is_too_long_or_too_deep_is_refused(start, puppet):
    run = start()
    for message, limit in (
        (b" " * ((1 << 20) + 1), "size"),
        (b"[" * 100_000 + b"\0", "nesting"),
        (b'{"method": "a.B", "parameters": {"pids": [[[[[[[1]]]]]]]}}\0', "nesting"),
        (b"[" + b"[]," * 1000 + b"1]\0", "nesting"),
    ):
        with connect(run) as connection:
            connection.sendall(message)
            assert limit_met(connection) == limit
    with Client(run.socket) as client:
        assert client.ps(comm='\\"' + "[" * 300) == []  # brackets in a string do not nest
        with pytest.raises(Client.Error, match="1 MiB"):
            client.resolve(puppet.pid, range(1 << 40, (1 << 40) + 200_000))
        assert client.status()["recording"]


def test_one_user_cannot_take_the_connections_of_another(start):
    run = start()
    with ExitStack() as held:
        for uid, most in ((NOBODY, 16), (1, 16), (2, 16), (3, 16), (4, 0), (0, 64)):
            with acting_as(uid):
                admitted = [held.enter_context(connect(run)) for _ in range(most)]
                assert limit_met(held.enter_context(connect(run))) == "connections"
            for connection in admitted[-1:]:
                connection.sendall(STATUS)
                assert reply_on(connection)["parameters"]["sees_everything"] == (uid == 0)
        with pytest.raises(Client.Error, match="connections at once"):
            Client(run.socket).status()


def test_a_silent_or_dripping_or_stalled_client_is_dropped(start):
    run = start(prefix=IMPATIENT)
    with (
        Client(run.socket) as client,
        connect(run) as silent,
        connect(run) as dripping,
        connect(run) as stalled,
    ):
        assert client.status()
        stalled.sendall(SAMPLES)
        with pytest.raises(BrokenPipeError):  # noqa: PT012
            for _ in range(200):
                dripping.send(b" ")
                time.sleep(0.1)
        assert limit_met(dripping) == "idle"
        assert silent.recv(1) == b""
        poller = select.poll()
        poller.register(stalled, 0)
        assert poller.poll(20_000)
        assert client.status()  # which connects again


def test_clients_that_do_not_read_hold_up_nobody(start, puppet):
    run = start()
    with ExitStack() as held:
        for _ in range(20):
            held.enter_context(connect(run)).sendall(SAMPLES)
        child = puppet.do("child", 100)
        with Client(run.socket) as client:
            assert client.report(pids=[child])[0]["symbol"] == "burn_in_child"
            assert (avoidable_notes(client), avoidable_losses(client.status())) == ([], 0)


def test_a_query_worker_that_is_stuck_or_dies_costs_only_its_users_query(start, puppet):
    run = start()
    with acting_as(NOBODY):
        theirs = connect(run)
    with theirs:
        theirs.sendall(call := b'{"method": "io.perfmapd.Ps"}\0')
        assert reply_on(theirs)["parameters"]["rows"] == []
        (worker,) = workers(run)
        worker.suspend()
        theirs.sendall(call)
        assert run.shares()["burn"] > 0.5
        worker.kill()
        assert "memory" in reply_on(theirs)["parameters"]["message"]
        theirs.sendall(call)
        assert reply_on(theirs)["parameters"]["rows"] == []


def test_no_helper_outlives_a_recorder_that_is_killed(start):
    run = start("dwarf")
    assert run.shares()
    helpers = psutil.Process(run.process.pid).children(recursive=True)
    run.kill()
    assert len(helpers) == 3  # the query worker, its ELF worker, and the unwinder's
    wait_until(lambda: not any(h.is_running() and h.status() != "zombie" for h in helpers))
