"""What stock toolchains make, recorded and asked about as a user would."""

import gzip
import re
import shutil
import zipfile
from base64 import b64decode
from collections import Counter

import pyarrow.parquet as pq
import pytest

from elf_files import bolted
from harness import (
    NO_PROBE,
    PAGE,
    PIPES,
    PROGRAMS,
    SHORT_SEGMENTS,
    Run,
    output,
    perfmapctl,
    require_program,
    require_root,
    rows_of,
)
from kernel_code import NAMES, assert_each_has_its_name

FAST = (*NO_PROBE, "--freq", 999)
HERE = PROGRAMS / "toolchains"


def stack_of(sample):
    return [frame["symbol"] for frame in sample["stack"] if frame["kind"] != "kernel"]


def address_of(program, function):
    return int(re.search(rf"(?m)^(\w+) \w {function}$", output("nm", program))[1], 16)


def stripped(whole, folder):
    """Returns a stripped copy, whose debug file waits in `aside`."""
    (folder / "aside").mkdir(parents=True)
    output("objcopy", "--only-keep-debug", whole, debug := folder / "aside/app.debug")
    output("objcopy", "--strip-all", f"--add-gnu-debuglink={debug}", whole, folder / "app")
    return folder / "app"


@pytest.fixture(scope="module")
def bare(build, tmp_path_factory):
    """A recording of a stripped program, and the label of each of its functions."""
    require_root()
    folder, whole = tmp_path_factory.mktemp("bare"), build("split.c", "-g")
    arguments = *FAST, "--debug-dir", folder / "later", "--", stripped(whole, folder), 0.4
    labels = {name: f"app+{address_of(whole, name):#x}" for name in ("sixty", "thirty", "main")}
    return Run(folder / "run", arguments).wait(), labels, folder


def test_stripped_code_is_split_by_function_and_has_no_symbol(bare):
    run, labels, _ = bare
    rows = run.ask("report")
    assert [(row["symbol"], row["label"]) for row in rows[:2]] == [
        (None, labels["sixty"]),
        (None, labels["thirty"]),
    ]
    assert rows[0]["unnamed_share"] > 0.8
    assert [row["label"] for row in run.ask("report", "--callers", labels["sixty"])] == [
        labels["main"]
    ]
    under = run.ask("samples", "--under", labels["thirty"])
    assert len(under) == rows[1]["total"]
    folded = perfmapctl(*run.where(), "export", "--format", "folded", "-o", "-").stdout
    assert f"{labels['main']};{labels['sixty']} " in folded


def test_a_report_says_once_what_would_name_stripped_code(bare):
    run, labels, _ = bare
    done = perfmapctl(*run.where(), "report")
    assert labels["sixty"] in done.stdout
    assert (
        len(re.findall(r"stripped code of \S+/app.*/usr/lib/debug/\.build-id/", done.stderr)) == 1
    )


@pytest.mark.parametrize("place", [".", "later"])
def test_a_debug_file_that_comes_later_names_an_old_recording(bare, place):
    run, _, folder = bare
    (folder / place).mkdir(exist_ok=True)
    debug = shutil.copy(folder / "aside/app.debug", folder / place / "app.debug")
    top = run.ask("report")[0]
    debug.unlink()
    assert (top["symbol"], "label" in top) == ("sixty", False)


def test_stripped_functions_are_compared_only_within_one_build(bare, record, build, tmp_path):
    run, labels, folder = bare
    same = record(*FAST, "--", folder / "app", 0.1).wait()
    rows = rows_of(perfmapctl("diff", run.state, same.state, "--json").stdout)
    (row,) = (row for row in rows if row.get("label") == labels["sixty"])
    assert row["before_self"] > row["after_self"] > 0
    other = stripped(build("split.c", "-g", "-O2"), tmp_path / "other")
    done = perfmapctl("diff", run.state, record(*FAST, "--", other, 0.1).wait().state, "--json")
    (row,) = (
        row
        for row in rows_of(done.stdout)
        if (row["path"] or "").endswith("/app") and not row["symbol"]
    )
    assert row["before_self_share"] > 0.8
    assert row["after_self_share"] > 0.6
    assert "compared as one" in done.stderr


def test_two_builds_of_one_name_in_one_answer_have_different_labels(bare, record, build, tmp_path):
    _, known, folder = bare
    other = stripped(build("split.c", "-g", "-Dthirty=other"), tmp_path / "other")
    run = record(*FAST, "--", "sh", "-c", f"{folder}/app 0.1; {other} 0.1").wait()
    start = known["sixty"].removeprefix("app")
    labels = [row["label"] for row in run.ask("report") if row.get("label", "").endswith(start)]
    assert sorted(re.sub(r"@\w{8}", "@", label) for label in labels) == [
        f"app{start}",
        f"app@{start}",
    ]


@pytest.fixture(scope="module")
def rust(build, tmp_path_factory):
    require_root()
    program = build("toolchains/nested.rs", "-O", "-g", "-Csplit-debuginfo=packed")
    return Run(tmp_path_factory.mktemp("rust"), (*FAST, "--", program, 400_000_000)).wait()


HOT, CHAIN = "nested::größe::计算", "nested::outer;nested::middle;nested::größe::计算"


def test_inline_gives_inlined_functions_their_shares(rust):
    assert rust.ask("report")[0]["symbol"] == "nested::outer"
    rows = {row["symbol"]: row for row in rust.ask("report", "--inline")}
    assert rows[HOT]["total_share"] > 0.9
    assert (
        rows["nested::middle"]["total"] == rows[HOT]["total"] > 10 * rows["nested::outer"]["self"]
    )
    callers = rust.ask("report", "--inline", "--callers", HOT)
    assert [row["symbol"] for row in callers] == ["nested::middle"]
    under = rust.ask("report", "--inline", "--under", HOT)
    assert under[0]["event_samples"] == rows[HOT]["total"]
    lines = {
        (row["symbol"], row["line"]): row for row in rust.ask("report", "--inline", "--by", "line")
    }
    assert lines["nested::middle", 27]["total"] == rows[HOT]["total"]
    assert HOT in {row["symbol"] for row in rust.ask("top", "--inline", "--count", 1)}
    compared = rows_of(perfmapctl("diff", rust.state, rust.state, "--inline", "--json").stdout)
    assert HOT in {row["symbol"] for row in compared}


@pytest.mark.parametrize("format", ["folded", "pprof", "firefox", "html", "perf", "parquet"])
def test_every_export_takes_inline(rust, tmp_path, format):
    done = perfmapctl(
        *rust.where(), "export", "--format", format, "--inline", "-o", to := tmp_path / "out"
    )
    assert done.returncode == 0, done.stderr
    if format == "parquet":
        stacks = pq.read_table(to / "stacks").to_pydict()
        assert any(CHAIN in ";".join(map(str, names[::-1])) for names in stacks["symbols"])
    elif format == "perf":
        require_program("perf")
        assert HOT in output("perf", "script", "-i", to)
    elif format == "html":
        packed = max(re.findall(r"[\w+/]{200,}=*", to.read_text()), key=len)
        assert b"nested::middle" in gzip.decompress(b64decode(packed))
    elif format == "folded":
        assert CHAIN in to.read_text()
    else:
        content = to.read_bytes()
        assert b"nested::middle" in (content if content[:1] == b"{" else gzip.decompress(content))


def split_program(folder):
    require_program("g++")
    output(
        "g++",
        "-O2",
        "-g",
        "-gsplit-dwarf",
        "-c",
        HERE / "first.cpp",
        HERE / "second.cpp",
        cwd=folder,
    )
    output("g++", "first.o", "second.o", "-o", "app", cwd=folder)
    return folder / "app"


def test_dwo_files_are_kept_in_the_recording(record, tmp_path):
    run = record(*FAST, "--", split_program(tmp_path), "[").wait()
    for file in tmp_path.glob("*.dwo"):
        file.unlink()
    assert run.ask("report", "--inline")[0]["symbol"] in ("scramble", "churn")


def test_missing_dwo_files_are_told_of_and_can_come_later(record, tmp_path):
    program = split_program(tmp_path)
    away = [file.rename(file.with_suffix(".away")) for file in list(tmp_path.glob("*.dwo"))]
    run = record(*FAST, "--", program, "[").wait()
    done = perfmapctl(*run.where(), "report", "--inline")
    assert (".dwo files were not found" in done.stderr, "churn" in done.stdout) == (True, False)
    for file in away:
        file.rename(file.with_suffix(".dwo"))
    done = perfmapctl(*run.where(), "report", "--inline")
    assert (".dwo" in done.stderr, "churn" in done.stdout) == (False, True)


def test_stripped_go_has_its_stacks_and_inlined_functions(record, tmp_path):
    require_program("go")
    output("go", "build", "-ldflags=-s -w", "-o", tmp_path / "app", HERE / "nested.go")
    run = record(*FAST, "--", tmp_path / "app", 100_000_000).wait()
    folded = perfmapctl(*run.where(), "export", "--format", "folded", "--inline", "-o", "-").stdout
    assert "runtime.goexit;runtime.main;main.main;main.outer;main.twice;main.scramble " in folded


def test_a_stack_crosses_what_bolt_has_moved_and_what_it_has_not(record, build, tmp_path):
    program = shutil.copy(build("split.c", "-fomit-frame-pointer", "-Wl,-q"), tmp_path / "app")
    samples = record(*FAST, "--", bolted(program, "sixty"), 0.2).wait().ask("samples")
    for name in ("sixty", "thirty"):
        own = {(stack_of(s)[1], s["truncated"]) for s in samples if s["symbol"] == name}
        assert own == {("main", False)}


def archive_of(folder, libraries):
    """Stores them in a zip file, each at the start of a page. Returns that, and their offsets."""
    offsets = []
    with zipfile.ZipFile(folder / "app.apk", "w") as archive:
        for number, library in enumerate(libraries):
            member = zipfile.ZipInfo(f"lib/{number}.so")
            start = archive.fp.tell() + 30 + len(member.filename) + 4
            member.extra = (
                b"\x35\xd9" + (-start % PAGE).to_bytes(2, "little") + bytes(-start % PAGE)
            )
            offsets.append(start + -start % PAGE)
            archive.writestr(member, library.read_bytes())
    return folder / "app.apk", offsets


@pytest.mark.parametrize("how", ["file", "memfd", "deleted", "appended"])
def test_libraries_inside_another_file_are_named_and_unwound(record, build, tmp_path, how):
    require_root()
    usual = "-shared", "-fPIC", "-nostdlib", "-fomit-frame-pointer"
    libraries = [  # the code of the second is far from its header
        build("toolchains/member.c", *usual, "-DNAME=near", "-DPADDING=1"),
        build("toolchains/member.c", *usual, "-DNAME=far", "-DPADDING=3000000", "-fuse-ld=lld"),
    ]
    (archive, offsets), loader = archive_of(tmp_path, libraries), build("toolchains/loader.c")
    if how == "appended":
        own = loader.read_bytes() + bytes(-loader.stat().st_size % PAGE)
        archive.write_bytes(own + archive.read_bytes())
        archive.chmod(0o755)
        loader, offsets = archive, [len(own) + offset for offset in offsets]
    entries = (address_of(library, "entry") for library in libraries)
    places = (word for pair in zip(offsets, entries, strict=True) for word in pair)
    samples = record(*FAST, "--", loader, how, archive, *places).wait().ask("samples")
    stacks = Counter(tuple(stack_of(sample)[:3]) for sample in samples)
    assert {stack[1] for stack in stacks if stack[1:] and stack[0] in ("near", "far")} == {"entry"}
    assert min(stacks[name, "entry", "main"] for name in ("near", "far")) > 0.3 * len(samples), (
        stacks
    )


@pytest.mark.parametrize("prefix", [{}, {"prefix": SHORT_SEGMENTS}], ids=["whole", "segmented"])
def test_bpf_programs_that_take_turns_each_have_their_name(record, build, spawn, prefix):
    require_root()
    process = spawn(build("toolchains/filters.c"), *NAMES, **PIPES)
    process.stdout.readline()  # the first is older than the recording
    run = record("--freq", 999, "--pid", process.pid, **prefix).begun()
    run.ask("report")
    printed, _ = process.communicate("\n")
    assert_each_has_its_name(samples := run.wait().ask("samples"), printed)
    by_report = {row["symbol"]: row["self"] for row in run.ask("report") if row["path"] == "[bpf]"}
    assert +Counter(by_report) == Counter(s["symbol"] for s in samples if s["path"] == "[bpf]")
