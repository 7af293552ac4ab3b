"""`perfmapctl push`, against a backend that decodes with the official classes."""

import json
import os
import shutil
import ssl
import subprocess
import sys
import time

import pytest
import trustme
from opentelemetry.proto.collector.profiles.v1development.profiles_service_pb2 import (
    ExportProfilesServiceResponse,
)

from backends import Backend
from harness import (
    NO_PROBE,
    PUNCTUAL_SEGMENTS,
    ROOT,
    ask_directory,
    assert_refused,
    free_port,
    run,
    wait_until,
)
from odd_names import NAMES
from perfmapd.store.summary import read_summary, write_summary
from viewing import CONTAINER

FORMATS = pytest.mark.parametrize("format", ["otlp", "pyroscope"])
SECRET = "s3cret-t0ken"


def pusher(*lines):
    """Gives a perfmapctl that waits a hundredth as long, and first runs these lines."""
    prelude = f"import sys; sys.path.append('{ROOT}/tests'); from patches import *"
    quick = "replace('push.sender.FIRST_PAUSE_SECONDS', 0.01)"
    main = "from perfmapd.cli.ask import main; main()"
    return sys.executable, "-c", "\n".join([prelude, quick, *lines, main])


def push(state, url, *more, format="otlp", patches=()):
    flags = "--state-dir", state, "--to", url, "--format", format, "--once"
    return run(*pusher(*patches), "push", *flags, *more)


def pushed(*arguments, **options):
    done = push(*arguments, **options)
    assert done.returncode == 0, done.stderr
    return done


def total(recorder, *flags):
    return recorder.ask("report", *flags)[0]["event_period"]


@pytest.fixture
def backend():
    with Backend() as backend:
        yield backend


@FORMATS
def test_each_measure_has_the_totals_of_report_and_is_sent_once(host, backend, format):
    done = pushed(host.state, backend.url, "--json", format=format)
    assert f"the recording has lost {host.status()['lost']} " in done.stderr
    row = json.loads(done.stdout)
    assert (row["samples"], row["requests"]) == (len(host.samples), len(backend.requests))
    for type, unit, event in (
        ("cpu", "nanoseconds", "cpu-clock"),
        ("off_cpu", "nanoseconds", "off-cpu"),
    ):
        assert {sample.unit for sample in backend.samples(type)} == {unit}
        assert backend.by_leaf(type).total() == total(host, "--event", event)
    first_run = "--until", f"mono:{host.first_run_ns}"
    mapped = total(host, "--event", "mapped-bytes", *first_run)
    assert backend.by_leaf("alloc_space").total() == mapped
    for type in ("alloc_space", "inuse_space"):
        assert {sample.unit for sample in backend.samples(type)} == {"bytes"}
    for name in ("sixty", "add_up", *NAMES):
        periods = (sample["period"] for sample in host.samples if sample["symbol"] == name)
        assert backend.by_leaf()[name] == sum(periods) > 0
    assert "Pushed 0 samples" in pushed(host.state, backend.url, format=format).stdout
    assert backend.repeats == 0


KEYS = {
    "otlp": "host.name service.name systemd.unit.name container.id k8s.pod.name "
    "k8s.namespace.name process.executable.name",
    "pyroscope": "host service_name unit container_id pod namespace process",
}


@FORMATS
def test_labels_say_whose_a_sample_is(host, backend, tmp_path, format):
    keys = KEYS[format]
    (logs := tmp_path / "containers").mkdir()
    (logs / f"nightly-7f9_billing_sum-up-{CONTAINER}.log").touch()
    node = f"from pathlib import Path; replace('push.kubernetes.LOGS', Path('{tmp_path}'))"
    flags = "--only", "cpu", "--label", "region=eu,west"
    pushed(host.state, backend.url, *flags, format=format, patches=[node])
    of = {sample.names[0]: sample for sample in backend.samples()}
    assert [of["sixty"].labels[key] for key in (*keys.split(), "region")] == [
        *(os.uname().nodename, "billing/sum-up", f"docker-{CONTAINER}.scope", CONTAINER),
        *("nightly-7f9", "billing", "split", "eu,west"),
    ]
    assert of["add_up"].labels[keys.split()[1]] == "web"
    python = "cpython" if format == "otlp" else "python"
    kinds = [of[name].kinds[0] for name in ("sixty", "add_up", NAMES[0])]
    assert kinds == ["native", python, "jit"]
    assert not backend.samples("off_cpu")
    assert "-S web.py" not in repr(backend.requests)
    more = "--command-lines", "--lines", "--cursor", tmp_path / "other"
    pushed(host.state, backend.url, *flags, *more, format=format)
    assert "-S web.py" in repr(backend.requests)
    assert backend.by_leaf()["innermost"]


@FORMATS
def test_totals_hold_across_an_outage_a_kill_and_a_restart_of_the_recorder(
    record, build, spawn, backend, format
):
    target = *NO_PROBE, "--freq", 499, "--pid", spawn(build("split.c"), 900).pid
    recorder = record(*target).begun()
    flags = "--socket", recorder.socket, "--to", backend.url, "--format", format, "--interval", "1s"
    command = *pusher("replace('push.windows.SETTLING_NS', 500_000_000)"), "push", *flags
    quiet = {"stdout": subprocess.DEVNULL, "stderr": subprocess.DEVNULL}
    first = spawn(*command, **quiet)
    wait_until(lambda: backend.requests)

    backend.answer, calls = lambda _: (503, {}, b"away"), len(backend.calls)
    wait_until(lambda: len(backend.calls) > calls + 3)

    def kill_before_the_reply(_):
        first.kill()
        first.wait()
        return None, {}, b""

    backend.answer = kill_before_the_reply
    wait_until(lambda: first.poll() is not None and len(backend.requests) > 1)

    backend.answer, taken = lambda _: None, len(backend.requests)
    spawn(*command, **quiet)
    wait_until(lambda: len(backend.requests) > taken)
    recorder.stop()
    recorder = record(*target, folder=recorder.state.parent).begun()
    time.sleep(0.3)
    recorder.stop()
    whole = total(recorder)
    record(*NO_PROBE, "--pid", spawn("sleep", 60).pid, folder=recorder.state.parent).begun()
    wait_until(lambda: backend.by_leaf().total() >= whole)
    assert (backend.by_leaf().total(), backend.repeats) == (whole, 1)


def test_once_sends_all_that_a_running_recorder_had(record, build, spawn, backend):
    target = "--pid", (split := spawn(build("split.c"), 900)).pid, "--pid", spawn("sleep", 60).pid
    recorder = record(*NO_PROBE, *target, prefix=PUNCTUAL_SEGMENTS).begun()
    wait_until(lambda: recorder.status()["samples"] > 300)
    split.kill()
    split.wait()
    flags = "--socket", recorder.socket, "--to", backend.url, "--format", "otlp", "--once"
    quick = pusher("replace('push.windows.SETTLING_NS', 500_000_000)")
    assert run(*quick, "push", *flags).returncode == 0
    own = sum(s.value for s in backend.samples() if s.names[0] != "[unsampled]")
    assert own == sum(sample["period"] for sample in recorder.ask("samples"))


def test_a_clock_that_was_set_back_hides_nothing_and_what_expired_is_told(host, backend, tmp_path):
    state = shutil.copytree(host.state, tmp_path / "state")
    _, second, *later = sorted(state.glob("segments/*"))
    for folder in (second, *later):
        summary = read_summary(folder)
        syncs = [s._replace(wall_offset_ns=s.wall_offset_ns - 10**12) for s in summary.clock_syncs]
        write_summary(folder, summary._replace(clock_syncs=syncs))
        folder.rename(tmp_path / folder.name)
    pushed(state, backend.url, "--only", "cpu")
    for folder in later:
        (tmp_path / folder.name).rename(folder)
    done = pushed(state, backend.url, "--only", "cpu")
    assert "gone before they could be pushed: 1" in done.stderr
    assert backend.by_leaf().total() == ask_directory(state, "report")[0]["event_period"]


def test_a_cursor_of_another_recording_starts_afresh(host, varied, backend, tmp_path):
    flags = "--only", "cpu", "--cursor", tmp_path / "cursor"
    pushed(host.state, backend.url, *flags)
    assert "of another recording" in pushed(varied.state, backend.url, *flags).stderr
    assert backend.by_leaf().total() == total(host) + total(varied)


def test_since_says_where_the_first_push_begins(host, backend):
    since = f"mono:{next(s['time_ns'] for s in host.samples if s['symbol'] == 'thirty')}"
    pushed(host.state, backend.url, "--only", "cpu", "--since", since)
    assert backend.by_leaf().total() == total(host, "--since", since)


@FORMATS
def test_large_requests_are_split(host, backend, format):
    backend.answer = lambda samples: len(samples) > 6 and (413, {}, b"")
    small = "replace('push.sender.LARGEST', 4000)"
    pushed(host.state, backend.url, "--only", "cpu", format=format, patches=[small])
    assert len(backend.calls) > len(backend.requests) > 4
    assert backend.by_leaf().total() == total(host)


def test_push_backs_off_and_honours_retry_after(host, backend):
    replies = [(429, {"Retry-After": "1"}, b""), (None, {}, b""), (502, {"Retry-After": "x"}, b"")]
    backend.answer = lambda _: replies and replies.pop(0)
    pushed(host.state, backend.url, "--only", "cpu")
    assert backend.calls[1][0] - backend.calls[0][0] >= 1
    assert (backend.by_leaf().total(), backend.repeats) == (total(host), 1)


def test_what_is_refused_is_reported_and_only_bad_data_is_dropped(host, backend, tmp_path):
    flags = "--only", "cpu", "--cursor", tmp_path / "cursor"
    away = push(host.state, f"http://127.0.0.1:{free_port()}", *flags)
    assert_refused(away, 1, "Connection refused", "Nothing is lost")
    for reply in (
        (401, {}, b"who?"),
        (307, {"Location": f"{backend.url}/elsewhere"}, b""),
        (202, {"Content-Type": "text/html"}, b"Log in"),
    ):
        backend.answer = lambda _, reply=reply: reply
        assert_refused(push(host.state, backend.url, *flags), 1, str(reply[0]), "Check --to")
    partial = {"rejected_profiles": 2, "error_message": "too old"}
    body = ExportProfilesServiceResponse(partial_success=partial).SerializeToString()
    replies, dropped = [(200, {}, body), (400, {}, b"malformed\x1b[2J")], []

    def refuse_the_first_two(samples):
        if not replies:
            return None
        dropped.append(samples)
        return replies.pop(0)

    backend.answer = refuse_the_first_two
    done = push(host.state, backend.url, *flags, "--json")
    assert_refused(done, 1, "rejected 2 of its profiles: too old", r"400 Bad Request malformed\x1b")
    row = json.loads(done.stdout)
    assert (row["rejected_profiles"], row["rejected_requests"]) == (2, 1)
    assert backend.by_leaf().total() + sum(s.value for s in dropped[1]) == total(host)


def test_credentials_go_over_tls_and_nowhere_else(host, tmp_path):
    (headers := tmp_path / "headers").write_bytes(
        f"\ufeff# ours\r\nAuthorization:  Bearer {SECRET} \r\n\r\nX-Scope-OrgID: shop".encode()
    )
    authority, tls = trustme.CA(), ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    authority.issue_cert("127.0.0.1").configure_cert(tls)
    authority.cert_pem.write_to_path(certificate := tmp_path / "ca.pem")
    flags = "--only", "cpu", "--headers", headers
    with Backend(tls) as backend:
        said = [untrusted := push(host.state, backend.url, *flags)]
        assert_refused(untrusted, 1, "certificate")
        assert not backend.calls
        replies = [(500, {}, f"cannot check Bearer {SECRET}".encode())]
        backend.answer = lambda _: replies and replies.pop()
        said.append(
            pushed(host.state, f"{backend.url}/?key={SECRET}", *flags, "--ca-file", certificate)
        )
        sent = backend.calls[-1][1]
        assert (sent["Authorization"], sent["X-Scope-OrgID"]) == (f"Bearer {SECRET}", "shop")
        said.append(push(host.state, backend.url.replace("//", f"//ann:{SECRET}@")))
        assert_refused(said[-1], 2, "--headers")
        headers.write_text(f"# ours\n{SECRET}\n")
        said.append(push(host.state, backend.url, *flags))
        assert_refused(said[-1], 2, "line 2 of")
    assert not any(SECRET in done.stdout + done.stderr for done in said)
    (cursor,) = tmp_path.glob("xdg/**/*.db")
    assert SECRET.encode() not in cursor.read_bytes()


def test_push_refuses_bad_options_and_sends_nothing(host, backend, tmp_path):
    (notes := tmp_path / "notes").write_text("mine")
    for flags, status, phrase in (
        (("--cursor", notes), 1, "a file of its own"),
        (("--ca-file", notes), 2, "PEM"),
        (("--headers", tmp_path / "none"), 2, "No such file"),
        (("--label", "a b=c"), 2, "KEY=VALUE"),
        (("--to", "127.0.0.1:4318"), 2, "no URL"),
    ):
        assert_refused(push(host.state, backend.url, *flags), status, phrase)
    assert (notes.read_text(), backend.calls) == ("mine", [])


def test_two_pushes_cannot_share_a_cursor(host, backend, spawn):
    flags = "--state-dir", host.state, "--to", backend.url, "--format", "otlp", "--only", "cpu"
    spawn(*pusher(), "push", *flags, stdout=subprocess.PIPE).stdout.readline()
    assert_refused(push(host.state, backend.url), 1, "another push")
