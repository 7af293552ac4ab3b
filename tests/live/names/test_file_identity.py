"""Files that share a device and an inode keep their own names, and a write ends a file's."""

import os
import shutil
from collections import defaultdict

import pytest

from harness import (
    NO_PROBE,
    PIPES,
    Puppet,
    output,
    patched,
    require_program,
    require_root,
    run,
    wait_until,
)

NAMES = "alpha", "gamma"  # of one length, so that the files are too


@pytest.fixture
def twins(build):
    """Programs that differ only in the name of their hot function, and have no build ids."""
    flags = "-static", "-Wl,--build-id=none"
    return {name: build("split.c", *flags, f"-Dsixty={name}") for name in NAMES}


def names_by_program(recorder):
    """Lists the names in each program, in the order in which the programs started."""
    names = defaultdict(set)
    for sample in recorder.ask("samples"):
        if sample["comm"] == "app" and sample["symbol"] in NAMES:
            names[sample["pid"]].add(sample["symbol"])
    return [names[pid] for pid in sorted(names)]


@pytest.fixture
def subvolumes(mounted, twins, tmp_path):
    require_root()
    require_program("mkfs.btrfs")
    with (disk := tmp_path / "disk").open("w") as file:
        file.truncate(128 << 20)
    output("mkfs.btrfs", "--quiet", disk)
    root = mounted("btrfs", "-o", "loop", source=disk)
    for name, program in twins.items():
        output("btrfs", "subvolume", "create", root / name)
        shutil.copy(program, root / name / "app")
    assert len({(root / name / "app").stat().st_ino for name in NAMES}) == 1
    return root


@pytest.mark.parametrize("start", ["$name/app", "chroot $name /app"], ids=["apart", "at_one_path"])
def test_twins_in_btrfs_subvolumes_keep_their_own_names(record, subvolumes, start):
    script = f"for name in alpha gamma alpha gamma; do {start} 0.2 & done; wait"
    recorder = record(*NO_PROBE, "--", "sh", "-c", script, cwd=subvolumes).wait()
    assert names_by_program(recorder) == [{"alpha"}, {"gamma"}] * 2
    assert recorder.status()["unsecured_binaries"] == 0


def test_twins_that_ran_before_the_recording_keep_their_own_names(record, subvolumes, spawn):
    apps = [spawn("chroot", subvolumes / name, "/app", 30) for name in NAMES * 2]
    pids = (word for app in apps for word in ("--pid", app.pid))
    recorder = record(*NO_PROBE, *pids, "--duration", "1s").wait()
    assert names_by_program(recorder) == [{"alpha"}, {"gamma"}] * 2


def test_a_twin_that_was_gone_too_soon_is_counted_and_borrows_no_name(record, subvolumes):
    script = "chroot alpha /app 0.1; echo; read go; chroot gamma /app 0.1; echo; read go"
    script += "; chroot alpha /app 0.1"
    recorder = record(*NO_PROBE, "--", "sh", "-c", script, cwd=subvolumes, **PIPES)
    recorder.process.stdout.readline()
    recorder.pause()
    os.write(recorder.process.stdin.fileno(), b"\n")
    recorder.process.stdout.readline()
    recorder.resume()
    os.write(recorder.process.stdin.fileno(), b"\n")
    assert names_by_program(recorder.wait()) == [{"alpha"}] * 2
    assert recorder.status()["unsecured_binaries"] == 1


def test_twins_on_an_overlay_of_two_file_systems_keep_their_own_names(record, mounted, twins):
    require_root()
    layers = [mounted("tmpfs") for _ in NAMES]
    for layer, (name, program) in zip(layers, twins.items(), strict=True):
        (layer / name).mkdir()
        shutil.copy(program, layer / name / "app")
    root = mounted("overlay", "-o", f"xino=off,lowerdir={layers[0]}:{layers[1]}")
    script = "alpha/app 0.2 & gamma/app 0.2; wait"
    recorder = record(*NO_PROBE, "--", "sh", "-c", script, cwd=root).wait()
    assert sorted(map(sorted, names_by_program(recorder))) == [["alpha"], ["gamma"]]


def test_images_with_fixed_times_that_are_mounted_in_turn_keep_their_own_names(
    record, twins, tmp_path
):
    require_root()
    require_program("mksquashfs")
    for name, program in twins.items():
        (folder := tmp_path / name).mkdir()
        shutil.copy(program, folder / "app")
        output("mksquashfs", folder, f"{folder}.img", "-quiet", "-all-time", 1, "-mkfs-time", 1)
    script = """for name in alpha gamma alpha; do
        mount -o loop $name.img mnt; mnt/app 0.3
        until umount mnt; do sleep 0.05; done  # it is busy while the program is being copied
    done"""
    (tmp_path / "mnt").mkdir()
    command = "unshare", "--mount", "sh", "-ec", script
    recorder = record(*NO_PROBE, "--", *command, cwd=tmp_path).wait()
    assert names_by_program(recorder) == [{"alpha"}, {"gamma"}, {"alpha"}]


def test_a_mount_is_free_once_its_program_is_copied_though_it_was_unwound_before(
    record, build, mounted, tmp_path
):
    require_root()
    point, gate = mounted("tmpfs"), tmp_path / "gate"
    program = shutil.copy(build("split.c"), point / "app")
    slow = patched(f"hold_until('{gate}', 'store.binary_store.BinaryStore.add_file')")
    script = f"{program} 0.5; echo done; read line"
    recorder = record(*NO_PROBE, "--", "sh", "-c", script, prefix=slow, **PIPES)
    assert "done\n" in iter(recorder.process.stdout.readline, "")
    assert run("umount", point).returncode != 0
    gate.touch()
    wait_until(lambda: run("umount", point).returncode == 0)
    assert recorder.process.poll() is None


@pytest.fixture
def running_plugin(record, build, tmp_path):
    """Returns the recorder of a process that spins in a library, and that library's path."""
    path = shutil.copy(build("plugin.c", "-shared", "-fPIC", "-DNAME=alpha"), tmp_path / "it.so")
    recorder = record(*NO_PROBE, "--", build("puppet.c"), **PIPES).begun()
    recorder.process.stdin.write(f"plugin 2500 0 0 0 {path} alpha\n")
    recorder.process.stdin.flush()
    wait_until(lambda: len(symbols_in(recorder, path)) > 100)
    return recorder, path


def symbols_in(recorder, path):
    return [sample["symbol"] for sample in recorder.ask("samples") if sample["path"] == str(path)]


def test_a_write_to_a_mapped_file_ends_its_names_and_is_counted(running_plugin):
    recorder, path = running_plugin
    with open(path, "r+b") as file:
        content = file.read().replace(b"alpha", b"gamma")
        file.seek(0)
        file.write(content)
    recorder.process.stdin.close()
    symbols = symbols_in(recorder.wait(), path)
    assert [symbol for symbol in symbols if symbol in ("alpha", None)][-1] is None
    assert min(symbols.count("alpha"), symbols.count(None)) > 50
    (row,) = (r for r in recorder.ask("report") if r["symbol"] == "alpha")
    assert row["self"] == symbols.count("alpha")
    assert recorder.status()["unsecured_binaries"] == 1


def test_a_mapped_file_that_is_only_touched_keeps_its_names(running_plugin):
    recorder, path = running_plugin
    output("touch", path)
    recorder.process.stdin.close()
    assert set(symbols_in(recorder.wait(), path)[-100:-5]) == {"alpha"}
    assert recorder.status()["unsecured_binaries"] == 0


def held_up_copy(gate):
    is_ours = "lambda _, file, found, version: found.st_mtime == 1e9"
    return f"hold_until('{gate}', 'store.binary_store.BinaryStore.add_file', {is_ours})"


def install(build, name, path):
    """Overwrites a library in place, with the size and the mtime that it had."""
    shutil.copyfile(library := build("plugin.c", "-shared", "-fPIC", f"-DNAME={name}"), path)
    os.utime(path, (1e9, 1e9))
    return library


def test_a_write_that_is_heard_of_late_spares_the_build_that_it_made(record, build, tmp_path):
    path, may_listen, may_copy = (tmp_path / name for name in ("it.so", "listen", "copy"))
    late = f"hold_until('{may_listen}', 'recorder.binaries.overwrites.OverwriteWatch._listen')"
    prefix = patched(late, held_up_copy(may_copy))
    recorder = record(*NO_PROBE, "--", build("puppet.c"), prefix=prefix, **PIPES).begun()
    puppet = Puppet(recorder.process)
    may_copy.touch()
    library = install(build, "alpha", path)
    puppet.do("plugin", 500, 0, 0, 0, path, "alpha")
    wait_until(lambda: recorder.has_copy_of(library))
    may_copy.unlink()
    install(build, "gamma", path)
    for gate in (may_listen, may_copy):
        puppet.do("plugin", 300, 0, 0, 0, path, "gamma")
        gate.touch()
    recorder.process.stdin.close()
    symbols = symbols_in(recorder.wait(), path)
    assert min(map(symbols.count, NAMES)) > 200


def test_a_file_that_is_overwritten_before_it_is_copied_borrows_no_name(record, build, tmp_path):
    path, gate = tmp_path / "it.so", tmp_path / "gate"
    prefix = patched(held_up_copy(gate))
    recorder = record(*NO_PROBE, "--", build("puppet.c"), prefix=prefix, **PIPES).begun()
    install(build, "alpha", path)
    Puppet(recorder.process).do("plugin", 500, 0, 0, 0, path, "alpha")
    install(build, "gamma", path)
    gate.touch()
    recorder.process.stdin.close()
    assert set(symbols_in(recorder.wait(), path)) == {None}
    assert recorder.status()["unsecured_binaries"] == 1
