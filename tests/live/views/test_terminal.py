"""What a person at a terminal gets: `top`, progress, completion and help."""

import re
import shlex
import subprocess

import pytest

from harness import BIN, NO_PROBE, output, perfmapctl, rows_of
from perfmapd.cli import command_line, commands
from terminal import Terminal

COLOUR = re.compile(rb"\x1b\[(\d+;)*(3[1-6]|9[1-6]|[34]8;5;\d+)(;\d+)*m")


@pytest.fixture
def live(record, build, spawn):
    return record(*NO_PROBE, "--freq", 999, "--pid", spawn(build("split.c"), 900).pid).begun()


def test_top_drills_from_process_to_function_to_callers(live):
    with Terminal(BIN / "perfmapctl", *live.where(), "top", "--interval", "0.3s") as top:
        top.expect("split")
        top.expect("sixty", after=b"\r")
        top.expect("callers of sixty", after=b"\r")
        top.expect("callers of main", after=b"\r")
        top.expect("sixty", after=b"\x1b[D\x1b[D")
        live.stop()
        top.expect("--state-dir")
        assert top.finish(after=b"q") == 0


def test_top_shows_a_name_as_text(varied):
    with Terminal(BIN / "perfmapctl", *varied.where(), "top") as top:
        top.expect("the recording has ended")
        top.expect(r"[bold]é\x1b[2J", after=b"f")
        assert top.finish(after=b"\x03") == 0


@pytest.mark.parametrize("flag", ["--socket", "--state-dir"])
def test_top_with_no_terminal_prints_each_round(live, flag):
    where = flag, live.socket if flag == "--socket" else live.state
    command = BIN / "perfmapctl", *where, "top", "--interval", "1.2s", "--count", 3
    rows = [row for row in rows_of(output(*command, "--json")) if row["symbol"] == "sixty"]
    assert rows[-1]["round"] == 2
    assert rows[-1]["self"] > rows[-2]["self"]
    assert re.search(r"^At .*\n\d+ samples .*\n.*\n.* sixty$", output(*command[:-1], 1), re.M)


def test_long_work_has_a_bar_on_a_terminal_and_heeds_no_color(tmp_path):
    command = BIN / "perfmapctl", "--state-dir", tmp_path / "state", "import", "-"
    for environment, is_coloured in (({"NO_COLOR": ""}, True), ({"NO_COLOR": "1"}, False)):
        with Terminal(*command, stdin=subprocess.PIPE, **environment) as terminal:
            terminal.expect_match(rb"0:00:(?!00)\d\d")  # a busy machine may not draw each second
            terminal.process.stdin.close()
            assert terminal.finish() == 1
            assert b"Reading" in terminal.shown
            assert bool(COLOUR.search(terminal.shown)) == is_coloured
    slow = f"sleep 1.2 | {shlex.join(map(str, command))} 2>&1; true"
    assert output("sh", "-c", slow).startswith("perfmapctl: cannot import")


@pytest.mark.parametrize(
    ("line", "completion"),
    [
        ("perfmapctl exp", "export"),
        ("perfmapctl export --format fi", "firefox"),
        ("perfmapctl report --calle", "--callers --callees"),
        ("perfmapd --call-", "--call-graph"),
    ],
)
def test_bash_completes_commands_flags_and_values(line, completion):
    program, *words = line.split()
    script = output(BIN / "perfmapctl", "completion", "bash", program)
    script += (
        f"COMP_WORDS=({line}); COMP_CWORD={len(words)}; _shtab_{program}; echo ${{COMPREPLY[@]}}"
    )
    assert output("bash", "-c", script).split() == completion.split()


def test_every_command_has_examples_and_they_are_well_formed():
    for name in commands.NAMES:
        command = commands.load(name)
        assert command.EXAMPLES, name
        for example in command.EXAMPLES:
            words = re.search(r"perfmapctl (.*?)( [|>]|\)|  |$)", example)[1].split()
            parser = command_line.parser(command_line._needed(words))
            assert parser.parse_args(command_line._join_times(words)).command == name
    assert commands.load("diff").EXAMPLES[0] in perfmapctl("diff", "--help").stdout
