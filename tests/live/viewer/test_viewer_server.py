"""Who the viewer's server answers, and what it gives to tools other than its page."""

import json
import os
import re
import socket
import sys
from collections import Counter
from urllib.parse import urlencode, urlsplit

import psutil
import pytest

from harness import (
    NO_PROBE,
    NOBODY,
    as_user,
    assert_refused,
    free_port,
    output,
    perfmapctl,
    require_program,
    run,
    wait_until,
)
from viewing import get, serving


def pprof_samples(url, tmp_path, **query):
    require_program("go")
    source = url.replace("/?", f"/debug/pprof/profile?{urlencode(query)}&")
    environment = os.environ | {"PPROF_TMPDIR": str(tmp_path), "NO_PROXY": "*"}
    text = output("go", "tool", "pprof", "-top", "-sample_index=0", source, env=environment)
    return Counter({name: int(n) for n, name in re.findall(r"^ *(\d+) .*%  (\w+)$", text, re.M)})


def test_the_viewer_listens_on_loopback_alone_at_the_port_given(host):
    with serving(*host.where(), "--no-open", "--port", port := free_port()) as url:
        assert re.fullmatch(rf"http://127\.0\.0\.1:{port}/\?token=[\w-]{{32}}", url)
        listening = (own for own in psutil.net_connections() if own.status == "LISTEN")
        assert [own.laddr.ip for own in listening if own.laddr.port == port] == ["127.0.0.1"]
        assert_refused(perfmapctl(*host.where(), "view", "--port", port), 1, "in use", "--port")
    assert_refused(perfmapctl("--state-dir", "/no/such", "view"), 1, "no recording")


@pytest.mark.parametrize("path", ["/", "/api/about", "/debug/pprof/profile", "/other"])
def test_the_viewer_demands_the_secret_and_its_own_host_and_origin(served, path):
    port = urlsplit(served).port
    for token in ("", "wrong", "é"):
        assert get(served, path, token=token)[0] == 403
    for headers in (
        {"Host": f"example.test:{port}"},
        {"Host": f"localhost.example.test:{port}"},
        {"Origin": "http://example.test"},
        {"Origin": f"http://127.0.0.1:{port + 1}"},
        {"Origin": "null"},
    ):
        assert get(served, path, headers)[0] == 403
    forwarded = {"Host": "localhost:8000", "Origin": "http://localhost:8000"}
    status, _, headers = get(served, path, forwarded)
    assert (status, headers["Referrer-Policy"]) == (404 if path == "/other" else 200, "no-referrer")


def test_a_bad_query_to_the_viewer_gets_a_message(served):
    for text in ("[", "[1]", "[" * 5000):
        assert get(served, "/api/stacks", q=text)[0] == 400
    for name, question in (
        ("stacks", {"pids": "x"}),
        ("stacks", {"since": "teatime"}),
        ("stacks", {"event": "none"}),
        ("load", {}),
        ("load", {"step_ns": 0}),
        ("load", {"step_ns": 2**70}),
        ("load", {"step_ns": 1, "event": "wall"}),
        ("space", {"event": "off-cpu", "pids": ["x"], "has_data": True}),
        ("origin", {"pid": 1, "address": "x", "wall_ns": "9" * 19}),
        ("source", {"function": ""}),
    ):
        _, body, _ = get(served, f"/api/{name}", q=json.dumps(question))
        assert "error" in json.loads(body.splitlines()[-1]), question
    assert get(served, "/debug/pprof/profile", seconds="-1")[0] == 400
    with socket.create_connection(("127.0.0.1", urlsplit(served).port)):  # and says nothing
        assert get(served)[0] == 200


def test_the_browser_gets_a_ticket_that_is_good_once_and_for_this_user(host, tmp_path):
    (browser := tmp_path / "browser").write_text(f'#!/bin/sh\necho "$1" >{tmp_path}/url')
    browser.chmod(0o755)
    with serving(*host.where(), env=os.environ | {"BROWSER": str(browser)}) as url:
        opened = wait_until(lambda: (tmp_path / "url").exists() and (tmp_path / "url").read_text())
        assert urlsplit(url).query not in opened
        fetch = (
            "import sys, urllib.request as r; r.build_opener(r.ProxyHandler({})).open(sys.argv[1])"
        )
        python = os.path.realpath(sys.executable)
        assert "403" in run(*as_user(NOBODY, python, "-c", fetch, opened.strip()), cwd="/").stderr
        assert url.endswith(get(opened.strip())[2]["Location"])
        assert get(opened.strip())[0] == 403


def test_pprof_reads_a_recording(served, host, tmp_path):
    found = pprof_samples(served, tmp_path)
    assert found["sixty"] == sum(sample["symbol"] == "sixty" for sample in host.samples)
    assert "sixty" not in pprof_samples(served, tmp_path, seconds=1)


def test_pprof_reads_a_recorders_next_seconds(record, build, spawn, tmp_path):
    recorder = record(*NO_PROBE, "--freq", 99, "--pid", spawn(build("split.c"), 900).pid).begun()
    wait_until(lambda: recorder.status()["samples"] > 40)
    with serving(*recorder.where(), "--no-open") as url:
        count = pprof_samples(url, tmp_path, seconds=1)["sixty"]
    assert 0 < count <= min(101, recorder.status()["samples"] - 40)
