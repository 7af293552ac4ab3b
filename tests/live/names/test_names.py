"""Code gets its own name, or none."""

import os
import shutil
from functools import partial
from pathlib import Path

import pytest

from harness import (
    NO_PROBE,
    PIPES,
    Puppet,
    ask_directory,
    perfmapctl,
    require,
    require_program,
    require_root,
    wait_until,
)


def hottest(run):
    return run.ask("report")[0]


@pytest.mark.parametrize(
    "flags",
    [
        "-pie",
        "-no-pie",
        "-static",
        "-pie -fuse-ld=lld",
        "-no-pie -fuse-ld=lld -Wl,--no-rosegment",
        "-pie -Wl,-z,max-page-size=0x200000",
        "-pie -Wl,-Ttext-segment=0x30000000",
        "-s -rdynamic",
    ],
)
def test_a_program_of_any_layout_is_named(record, build, flags):
    if "lld" in flags:
        require_program("ld.lld")
    program = build("split.c", *flags.split())
    row = hottest(record(*NO_PROBE, "--freq", 499, "--", program, 0.2).wait())
    assert (row["symbol"], row["path"]) == ("sixty", str(program))


def test_a_prelinked_library_is_named(record, build):
    library = build(
        "plugin.c", "-shared", "-fPIC", "-DNAME=alpha", "-Wl,-Ttext-segment=0x3000000000"
    )
    run = record(*NO_PROBE, "--", build("puppet.c"), **PIPES)
    Puppet(run.process).do("plugin", 200, 0, 0, 0, library, "alpha")
    assert hottest(run)["symbol"] == "alpha"


def test_a_stripped_program_has_a_path_and_no_names(record, build):
    program = build("split.c", "-s")
    row = hottest(record(*NO_PROBE, "--", program, 0.2).wait())
    assert (row["symbol"], row["path"]) == (None, str(program))


def test_cpp_is_demangled(record, build):
    run = record(*NO_PROBE, "--", build("shapes.cpp")).wait()
    assert hottest(run)["symbol"] == "geometry::Circle<double>::spin"


@pytest.mark.parametrize("flags", [(), ("-Csymbol-mangling-version=v0",)])
def test_rust_is_demangled(record, build, flags):
    run = record(*NO_PROBE, "--", build("engine.rs", "-O", *flags)).wait()
    assert hottest(run)["symbol"] in (
        "engine::motor::Piston::stroke",
        "<engine::motor::Piston>::stroke",
    )


def test_the_functions_of_the_vdso_are_named(record, puppet):
    run = record(*NO_PROBE, "--pid", puppet.pid).begun()
    (vdso,) = (row for row in run.ask("maps", puppet.pid) if row["path"] == "[vdso]")
    addresses = map(hex, range(int(vdso["start"], 16), int(vdso["end"], 16), 4))
    named = {(r["symbol"], r["source"]) for r in run.ask("resolve", puppet.pid, *addresses)}
    assert named & {("__vdso_clock_gettime", "vdso"), ("__kernel_clock_gettime", "vdso")}


def test_samples_in_the_vdso_are_placed_there(record, build):
    run = record(*NO_PROBE, "--", build("busy.c"), "vdso").wait()
    assert any(row["path"] == "[vdso]" and row["total_share"] > 0.3 for row in run.ask("report"))


def test_kernel_frames_and_their_user_callers_are_named(record, build):
    require_root()
    run = record(*NO_PROBE, "--", build("busy.c"), "kernel").wait()
    stacks = [[f["symbol"] for f in sample["stack"]] for sample in run.ask("samples")]
    reading = [stack for stack in stacks if "vfs_read" in stack]
    assert len(reading) > len(stacks) / 2
    assert all({"read", "__read"} & set(stack) for stack in reading)
    with open("/proc/kallsyms") as file:
        (address,) = (line.split()[0] for line in file if line.endswith(" vfs_read\n"))
    (row,) = run.ask("resolve", run.ask("ps")[0]["pid"], address)
    assert (row["symbol"], row["source"]) == ("vfs_read", "kernel")


def test_a_recording_names_a_deleted_program_from_anywhere(record, build, tmp_path):
    program = shutil.copy(build("split.c"), tmp_path / "gone")
    run = record(*NO_PROBE, "--", program, 0.2).wait()
    os.unlink(program)
    moved = run.state.rename(tmp_path / "moved")
    assert ask_directory(moved, "report")[0]["symbol"] == "sixty"


def test_a_program_replaced_before_the_recording_is_named(record, build, spawn, tmp_path):
    puppet = Puppet(spawn(program := shutil.copy(build("puppet.c"), tmp_path / "app"), **PIPES))
    os.unlink(program)
    shutil.copy(build("split.c"), program)
    run = record(*NO_PROBE, "--pid", puppet.pid).begun()
    (row,) = run.ask("resolve", puppet.pid, hex(puppet.do("address")))
    assert (row["symbol"], row["source"], row["path"]) == ("burn", "elf", f"{program} (deleted)")


@pytest.mark.parametrize(
    "how", ["overwritten", "overwritten with its old mtime", "unlinked at once"]
)
def test_builds_that_take_turns_under_one_path_keep_their_own_names(record, build, tmp_path, how):
    require_root()
    names = ["alpha", "gamma", "delta"]  # of one length, so that the files are too
    builds = [build("plugin.c", "-shared", "-fPIC", f"-DNAME={name}") for name in names]
    run = record("--freq", 999, "--", build("puppet.c"), **PIPES)
    puppet, path = Puppet(run.process), tmp_path / "plugin.so"
    run.ask("ps")  # on a slow machine, the program's own files would hold up the first build
    for library, name in zip(builds, names, strict=True):
        shutil.copyfile(library, path)
        if "mtime" in how:
            os.utime(path, (1e9, 1e9))
        assert puppet.do("plugin", 300, int("unlinked" in how), 0, 0, path, name) > 0
        wait_until(partial(run.has_copy_of, library))
    symbols = [s["symbol"] for s in run.ask("samples") if (s["path"] or "").startswith(str(path))]
    in_turn = [symbol for symbol in symbols if symbol in names]
    assert in_turn == sorted(in_turn, key=names.index)
    assert min(map(in_turn.count, names)) > 200


def test_a_build_that_was_overwritten_unseen_gets_no_name(record, build, puppet, tmp_path):
    old, new = (build("plugin.c", "-shared", "-fPIC", f"-DNAME={n}") for n in ("alpha", "gamma"))
    run = record(*NO_PROBE, "--freq", 999, "--pid", puppet.pid).begun()
    path = shutil.copyfile(old, tmp_path / "plugin.so")
    run.pause()
    puppet.do("plugin", 100, 0, 0, 0, path, "alpha")
    shutil.copyfile(new, path)
    run.resume()
    assert {row["symbol"] for row in run.ask("report") if row["path"] == str(path)} == {None}
    assert run.status()["unsecured_binaries"] == 1


@pytest.mark.parametrize("mount", ["--bind lower", "-t overlay -o lowerdir=lower:empty none"])
def test_a_program_in_a_containers_own_root_is_named(record, build, tmp_path, mount):
    require_root()
    require("overlay" in Path("/proc/filesystems").read_text(), "needs overlayfs")
    script = f"""
        mount -t tmpfs none {tmp_path}; cd {tmp_path}; mkdir lower empty root
        cp {build("split.c", "-static")} lower/app
        mount {mount} root
        exec chroot root /app 0.3
    """
    run = record(*NO_PROBE, "--", "unshare", "--mount", "sh", "-ec", script).wait()
    assert hottest(run)["symbol"] == "sixty"


def test_binaries_beyond_the_quota_are_counted_and_explained(record, puppet):
    run = record(*NO_PROBE, "--binary-quota", "1K", "--pid", puppet.pid).begun()
    (row,) = run.ask("resolve", puppet.pid, hex(puppet.do("address")))
    assert (row["mapped"], row["symbol"]) == (True, None)
    assert "binary_quota" in row["reason"]
    assert run.status()["unsecured_binaries"] > 0


def test_control_characters_in_a_name_never_reach_the_terminal(record, build, tmp_path):
    program = shutil.copy(build("split.c"), os.fsdecode(bytes(tmp_path) + b"/a\x1b[2J\xff\nb"))
    run = record(*NO_PROBE, "--", program, 0.2).wait()
    pid = run.ask("ps")[0]["pid"]
    for question in (["report"], ["ps"], ["samples"], ["status"], ["maps", pid]):
        assert "\x1b" not in run.log + perfmapctl(*run.where(), *question).stdout
    row = hottest(run)
    assert (row["symbol"], row["path"]) == ("sixty", f"{tmp_path}/a\x1b[2J\\xff\\012b")
