"""`annotate`, and the shapes that `report` takes for a person to read."""

import os
import re
import shutil
import sys

import pytest

import perfmapd
from harness import BIN, NO_PROBE, PROGRAMS, output, perfmapctl, require_program
from terminal import Terminal


def said(recorder, *question):
    done = perfmapctl(*recorder.where(), *question)
    assert done.returncode == 0, done.stderr
    return done.stdout + done.stderr


def of_kind(rows, kind):
    return [row for row in rows if row["kind"] == kind]


def test_instructions_are_objdumps_and_have_every_sample(host, build):
    require_program("objdump")
    listing = output("objdump", "--disassemble=local", "--insn-width=16", build("inlined.c", "-g"))
    expected = re.findall(r"^ +([0-9a-f]+):\t", listing, re.M)
    instructions = of_kind(rows := host.ask("annotate", "local"), "instruction")
    assert [row["address"][2:] for row in instructions] == expected
    assert all(row["instruction"] for row in instructions)
    own = [int(sample["ip"], 16) for sample in host.samples if sample["symbol"] == "local"]
    assert sum(row["self"] for row in instructions) == len(own) > 0
    for row in instructions:
        assert row["self"] == sum(ip % 4096 == int(row["address"], 16) % 4096 for ip in own)
    assert max(of_kind(rows, "line"), key=lambda row: row["self"])["line"] == 9
    assert re.search(r"% +\d+ +5 .*// line 5", said(host, "annotate", "innermost"))


def test_python_has_lines_and_the_kernel_says_why_it_has_no_instructions(host):
    assert re.search(r"% +\d+ +13 .*# the slow line", said(host, "annotate", "find_st"))
    leaf = next(s["symbol"] for s in host.samples if s["path"] == "[kernel.kallsyms]")
    assert "the kernel's code is not kept" in said(host, "annotate", leaf)


def test_jit_code_is_disassembled_from_its_jitdump(record, tmp_path):
    play = (
        "from stage import *; os.environ['PLAY'] = 'x'; dump, at = Dump(), put(memory()); "
        "dump.lines(at, (0, 7, b'loop.js')); dump.load(at, 'spin', LOOP.ljust(SLOT, bytes(1))); "
        "run(at, 'spin')"
    )
    environment = os.environ | {"PYTHONPATH": str(PROGRAMS / "jit")}
    recorder = record(*NO_PROBE, "--", sys.executable, "-Sc", play, cwd=tmp_path, env=environment)
    rows = recorder.wait().ask("annotate", "spin")
    loop = of_kind(rows, "instruction")[:3]
    assert [row["instruction"].split()[0] for row in loop] in (
        ["dec", "jne", "ret"],
        ["subs", "b.ne", "ret"],
    )
    (line,) = of_kind(rows, "line")
    assert (line["file"], line["line"], line["self"]) == (
        "loop.js",
        7,
        sum(r["self"] for r in loop),
    )


def test_a_source_file_that_has_changed_is_not_shown(record, tmp_path):
    source = shutil.copy(PROGRAMS / "inlined.c", tmp_path)
    output("cc", "-O1", "-g", source, "-o", tmp_path / "inlined")
    recorder = record(*NO_PROBE, "--", tmp_path / "inlined").wait()
    assert "// line 9" in said(recorder, "annotate", "local")
    (tmp_path / "inlined.c").write_text("// another\n" * 20)
    text = said(recorder, "annotate", "local")
    assert "has changed since" in text
    assert "another" not in text


def test_report_takes_the_top_rows_by_self_or_total(host):
    rows = host.ask("report")
    assert host.ask("report", "-n", 3) == rows[:3]
    totals = [row["total_share"] for row in host.ask("report", "--sort", "total")]
    assert totals == sorted((row["total_share"] for row in rows), reverse=True)
    assert f"and {len(rows) - 3} more rows" in said(host, "report", "-n", 3)
    assert "more rows" not in said(host, "report")
    with Terminal(BIN / "perfmapctl", *host.where(), "report") as terminal:
        assert terminal.finish() == 0
        assert f"and {len(rows) - 32} more rows".encode() in terminal.shown


def test_a_tree_has_each_path_with_its_own_samples(host):
    rows = host.ask("report", "--tree", "--callees", "main", "--comm", "split")
    below = [(row["symbol"], row["total"]) for row in rows if row["depth"] == 1]
    assert below[:3] == [(name, host.totals[name]) for name in ("sixty", "thirty", "ten")]
    text = said(host, "report", "--tree", "--frames", "python", "--under", "checkout")
    assert re.search(r"shop.py( +)checkout\n.*shop.py\1  find_stock\n", text)


@pytest.mark.parametrize(
    ("question", "phrase"),
    [
        (("report", "--callers", "thirt"), "thirt is taken to mean thirty"),
        (("report", "--callers", "tihrty"), "Did you mean: thirty"),
        (("report", "--callers", "_start"), "it is their outermost frame"),
        (("annotate", "tihrty"), "Did you mean: thirty"),
        (("report", "--pid", 4194303), "no such process was recorded: none has pid 4194303"),
        (("samples", "--comm", "splat"), "Did you mean split?"),
        (("ps", "--unit", "wep.service"), "Did you mean web.service?"),
        (("report", "--until", "2020-01-01"), "outside the recording"),
    ],
)
def test_a_name_in_part_is_taken_and_an_empty_answer_has_its_cause(host, question, phrase):
    assert phrase in (text := said(host, *question))
    assert "--callers" not in question or "No samples" not in text


def test_client_opens_a_finished_recording(host):
    with perfmapd.Client(host.state) as client:
        assert client.report() == host.ask("report")
        assert client.annotate("sixty") == host.ask("annotate", "sixty")
        assert client.status()["samples"] == len(list(client.samples()))
        with pytest.raises(client.Error, match="colour"):
            client.report(colour="red")
