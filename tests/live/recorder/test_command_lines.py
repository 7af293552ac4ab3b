"""Each process's command line."""

import shlex
import sys

from harness import NO_PROBE, PIPES, require_root, wait_until


def commands(recorder):
    return [row["cmdline"] for row in recorder.ask("ps")]


def test_even_the_shortest_program_has_its_arguments(record):
    require_root()
    script = "for n in 1 2 3; do /bin/true $n 'a b' é; done; /bin/true $(seq 2000); (exit)"
    recorder = record("--unmap-source", "bcc", "--", "sh", "-c", script).wait()
    found = commands(recorder)
    assert [f"/bin/true {n} 'a b' 'é'" for n in "123"] == found[1:4]
    assert found.count(shlex.join(["sh", "-c", script])) == 2  # a child that runs nothing else
    assert found[-2].startswith("/bin/true 1 2 3 ")
    assert found[-2].rstrip("'").endswith("…")
    events = recorder.ask("replay", "--events")
    assert "seq\x002000\0" in [
        row["fields"]["words"] for row in events if row["event"] == "command"
    ]


def test_two_scripts_that_were_running_already_are_told_apart(record, spawn, tmp_path):
    words = []
    for name in ("mail.py", "index.py"):
        (tmp_path / name).write_text("print(flush=True)\nwhile True: pass")
        words.append([sys.executable, "-S", str(tmp_path / name)])
    scripts = [spawn(*own, **PIPES) for own in words]
    assert all(script.stdout.readline() for script in scripts)
    pids = ",".join(str(script.pid) for script in scripts)
    recorder = record(*NO_PROBE, "--pid", pids, "--duration", "0.3s").wait()
    rows = recorder.ask("report", "--by", "process")
    assert {row["cmdline"] for row in rows} == {*map(shlex.join, words)} == {*commands(recorder)}
    (row,) = recorder.ask("report", "--by", "comm")
    assert row["self"] == sum(own["self"] for own in rows)


def test_a_program_that_hides_its_password_at_the_start_has_it_hidden(record, spawn):
    require_root()
    hide = "$0 = 'client ****'; $| = 1; print qq(\\n); 1 while 1"
    recorder = record("--", "perl", "-e", hide, "hunter2", **PIPES).begun()
    recorder.process.stdout.readline()
    wait_until(lambda: commands(recorder) == ["client ****"])
