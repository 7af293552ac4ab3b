"""Ways in which programs make, move and name code. `plays.py NAME` plays one, in a folder that
has the libraries which tests/live/names/test_generated.py builds."""

import ctypes
import os
import struct
import subprocess
import sys
import time
from mmap import MAP_ANONYMOUS, MAP_PRIVATE, MAP_SHARED
from pathlib import Path

from stage import (
    LOOP,
    PAGE,
    RW,
    RWX,
    RX,
    SLOT,
    Dump,
    announce,
    checked,
    in_child,
    libc,
    line,
    memory,
    move,
    protect,
    put,
    rest,
    run,
    unmap,
    write_map,
)

HUGE, MAP_HUGETLB = 2 << 20, 0x40000
CLONE_NEWNS, CLONE_NEWPID, CLONE_NEWTIME = 0x20000, 0x20000000, 0x80
PLAYS = {}


def play(function):
    PLAYS[function.__name__] = function
    return function


def named(at, name):
    run(announce(put(at), name), name, source="perf-map")


# Perf maps.


@play
def map_of_an_address_that_is_used_again():
    at = 0
    for generation in range(3):
        named(at := memory(at=at), f"generation {generation}")
        unmap(at)
    run(put(memory(at=at)), None)


@play
def map_of_code_that_is_overwritten():
    at = memory()
    for tier in range(3):
        announce(put(at), f"tier{tier}")
        run(at, f"tier{tier}")


@play
def map_that_is_rewritten():
    kept, at = announce(put(memory()), "kept"), memory()
    rest()
    for name in ("a long name", "short", "other", "the longest name of all"):
        write_map(line(put(at), name), "wb")
        run(at, name, seconds=0.5)  # a line that is overwritten before it is read is lost
    run(kept, "kept")


@play
def map_that_is_replaced_by_renaming():
    at, draft = put(memory()), Path(f"/tmp/perf-{os.getpid()}.draft")
    for name in ("first", "second"):
        draft.write_bytes(line(at, name))
        draft.rename(draft.with_suffix(".map"))
        run(at, name)


@play
def map_with_a_torn_line():
    text = line(at := put(memory()), "in two parts")
    write_map(text[:-7])
    rest()
    write_map(text[-7:])
    run(at, "in two parts")
    run(put(at + SLOT), None)
    write_map(line(at + SLOT, "cut off by a crash")[:-6])


@play
def map_written_at_exit():
    gone = put(memory())
    run(gone, None)
    unmap(gone)
    at = put(memory(at=gone))
    for _ in range(4):
        run(at, "late", backdated=True)
    time.sleep(0.3)
    announce(at, "late")
    os._exit(0)


@play
def map_written_at_exit_about_code_that_took_anothers_place():
    # The two loops differ in an instruction that is never reached.
    run(at := put(memory(), LOOP + b"\1"), None, 0.5)
    put(at, LOOP + b"\2")
    run(at, "second", 0.3, may_lack=True)
    run(at, "second", backdated=True)
    rest()  # a sample inside the interval in which the line was written is not backdated
    announce(at, "second")
    os._exit(0)


@play
def map_written_at_exit_with_two_names_for_an_address():
    run(at := put(memory()), None)
    write_map(line(at, "one") + line(at, "other"))


@play
def map_written_just_before_each_unmap():
    at = 0
    for generation in range(3):
        run(at := put(memory(at=at)), f"late{generation}", may_lack=True)
        announce(at, f"late{generation}")


@play
def map_in_every_spelling():
    at = memory()
    write_map(
        b"garbage\n\n0x%016x 0x40 with  spaces (and) <signs>\r\n" % put(at)
        + b"%X\t40\t\xff\x1b[2J\xc3\xa9\n" % put(at + SLOT)
        + b"%x 40 _ZN8geometry4spinEl\n" % put(at + 2 * SLOT)
    )
    run(at, "with  spaces (and) <signs>")
    run(at + SLOT, "\\xff\x1b[2Jé")
    run(at + 2 * SLOT, "geometry::spin")


@play
def map_that_is_deleted_at_once():
    announce(at := put(memory()), "fleeting")
    rest()
    os.unlink(f"/tmp/perf-{os.getpid()}.map")
    run(at, "fleeting")


@play
def map_from_before_an_exec():
    at = memory(at=0x7000_0000)
    if len(sys.argv) == 2:
        named(at, "before")
        announce(at + SLOT, "stale")
        os.execv(sys.executable, [sys.executable, *sys.argv, "again"])
    named(at + 2 * SLOT, "after")
    run(put(at), None)
    run(put(at + SLOT), None)


@play
def map_survives_mprotect_and_merges():
    at = memory(2 * PAGE, RW)
    announce(put(at), "steady")
    for prot in (RX, RWX):
        protect(at, PAGE, prot)
        protect(at, 2 * PAGE, prot)
        run(at, "steady")
    run(put(memory(at=at)), None)


@play
def map_moves_with_mremap():
    named(at := memory(), "traveller")
    there = move(at)
    for _ in range(4):
        run(there, "traveller")
    run(put(memory(at=at)), None)


@play
def dump_of_functions_that_take_turns():
    dump, at = Dump(), memory(2 * PAGE)
    for name, place in (("first", at + SLOT), ("beside", at + PAGE), ("instead", at + SLOT)):
        dump.load(put(place), name, LOOP.ljust(SLOT, b"\0"))
        run(place, name)


@play
def shared_code_that_a_forked_worker_names_in_its_parents_map():
    named(at := memory(flags=MAP_SHARED | MAP_ANONYMOUS), "stub")
    with open(f"/tmp/perf-{os.getpid()}.map", "ab", buffering=0) as parents:

        def worker():
            for name in ("trace", "next trace"):
                rest()
                parents.write(line(put(at + SLOT), name))
                run(at + SLOT, name)
            run(at, "stub")

        os.waitpid(in_child(worker), 0)
    run(at + SLOT, "next trace")


@play
def shared_code_that_a_forked_sibling_named_before_its_exit():
    shared, private = memory(flags=MAP_SHARED | MAP_ANONYMOUS), put(memory())
    rest()

    def first():
        named(shared, "the first's")
        named(private, "the first's own")

    def second():
        run(shared, "the first's")
        run(private, None)

    for child in (first, second):
        os.waitpid(in_child(child), 0)
        rest()


@play
def shared_code_that_another_program_has_at_another_address():
    os.ftruncate(fd := os.memfd_create("code", 0), 2 * PAGE)
    at = memory(2 * PAGE, flags=MAP_SHARED, fd=fd)
    rest()
    script = f"from stage import *; at = libc.mmap(0, PAGE, RWX, 1, {fd}, PAGE); rest(); "
    script += "Dump().load(put(at), 'dumped'); rest()"
    environment = os.environ | {"PYTHONPATH": sys.path[0]}
    subprocess.run([sys.executable, "-Sc", script], env=environment, close_fds=False, check=True)
    run(at + PAGE, "dumped")
    run(put(at), None)


@play
def shared_code_lends_no_names_to_what_takes_its_place():
    at = put(memory(flags=MAP_SHARED | MAP_ANONYMOUS))
    rest()

    def child():
        announce(put(memory(prot=RW, at=at)), "private")
        protect(at, PAGE, RX)
        rest()

    os.waitpid(in_child(child), 0)
    run(at, None)


@play
def shared_code_of_a_daemon_whose_first_process_is_gone():
    def first():
        named(at := memory(flags=MAP_SHARED | MAP_ANONYMOUS), "stub")
        firsts = open(f"/tmp/perf-{os.getpid()}.map", "ab", buffering=0)  # noqa: SIM115

        def daemon():
            time.sleep(0.3)
            firsts.write(line(put(at + SLOT), "later"))
            run(at + SLOT, "later")

        in_child(daemon)

    reading, writing = os.pipe()
    os.waitpid(in_child(first), 0)
    os.close(writing)
    os.read(reading, 1)  # until the daemon has ended


@play
def map_is_inherited_up_to_the_fork():
    named(at := memory(), "inherited")

    def child():
        rest()
        for _ in range(4):
            run(at, "inherited")
        run(put(at + SLOT), None)
        named(at + 2 * SLOT, "the child's")

    pid = in_child(child)
    rest()
    announce(at, "the parent's next")
    announce(at + SLOT, "the parent's other")
    os.waitpid(pid, 0)
    run(at, "the parent's next")
    run(put(at + 2 * SLOT), None)


@play
def map_of_every_kind_of_memory():
    os.ftruncate(fd := os.memfd_create("code"), PAGE)
    put(memory(prot=RW, flags=MAP_SHARED, fd=fd))
    run(announce(memory(prot=RX, flags=MAP_SHARED, fd=fd), "two views"), "two views")
    named(memory(flags=MAP_SHARED | MAP_ANONYMOUS), "shared")
    segment = checked(libc.shmget(0, PAGE, 0o700))
    at = checked(libc.shmat(segment, None, 0o100000))  # SHM_EXEC
    libc.shmctl(segment, 0, None)
    named(at, "System V")
    named(memory(HUGE, flags=MAP_PRIVATE | MAP_ANONYMOUS | MAP_HUGETLB), "huge")
    os.ftruncate(fd := os.memfd_create("huge", os.MFD_HUGETLB), HUGE)
    named(memory(HUGE, flags=MAP_SHARED, fd=fd), "hugetlbfs")
    (path := Path("code.bin")).write_bytes(LOOP)
    with path.open("rb") as file:
        run(announce(memory(prot=RX, flags=MAP_PRIVATE, fd=file.fileno()), "file"), "file")


def _in_container(inside):
    checked(libc.unshare(CLONE_NEWNS | CLONE_NEWPID | CLONE_NEWTIME))
    Path("/proc/self/timens_offsets").write_text("monotonic 1000 0")
    checked(libc.mount(None, b"/", None, 0x44000, None))  # MS_REC | MS_PRIVATE
    checked(libc.mount(b"none", b"/tmp", b"tmpfs", 0, None))
    os.chdir("/tmp")
    os.waitpid(in_child(inside), 0)


@play
def map_and_dump_in_a_container():
    def inside():
        at = memory()
        Dump().load(put(at), "dumped inside")
        run(at, "dumped inside", clock_offset=1000 * 10**9)
        run(put(at + SLOT), "at exit inside", clock_offset=1000 * 10**9)
        announce(at + SLOT, "at exit inside")

    _in_container(inside)


@play
def map_that_is_left_behind_by_chroot():
    at = put(memory())
    with open(f"/tmp/perf-{os.getpid()}.map", "ab", buffering=0) as file:
        file.write(line(at, "outside"))
        run(at, "outside")
        os.makedirs("jail/tmp")
        os.chroot("jail")
        named(memory(), "inside")
        time.sleep(1.3)
        file.write(line(at, "still outside"))
        run(at, "still outside")


# Jitdumps.


@play
def dump_of_pages_that_merge():
    dump, at = Dump(), memory(3 * PAGE, RW)
    for page in range(3):
        protect(put(at + page * PAGE), PAGE, RX)
        dump.load(at + page * PAGE, f"page{page}")
    for page in range(3):
        run(at + page * PAGE, f"page{page}", source="jitdump")
    unmap(at + PAGE)
    run(put(memory(at=at + PAGE)), None)
    run(at + 2 * PAGE, "page2")


def _overwriting(dump):
    run(at := put(memory()), None)
    for tier in range(2):
        dump.load(at, f"tier{tier}")
        run(at, f"tier{tier}")
    dump.file.close()


@play
def dump_that_is_buffered_until_exit():
    _overwriting(Dump(is_buffered=True))


@play
def dump_in_the_other_byte_order():
    _overwriting(Dump(">"))


@play
def dump_with_counter_stamps():
    # rdtsc, shl, or, ret; or else mrs, ret
    code = "0f31 48c1e220 4809d0 c3" if len(LOOP) == 6 else "40e03bd5 c0035fd6"
    counter = ctypes.CFUNCTYPE(ctypes.c_uint64)(put(memory(), bytes.fromhex(code)))
    _overwriting(Dump(clock=counter, flags=1))


@play
def dump_with_an_unknown_clock():
    Dump(clock=time.time_ns).load(at := put(memory()), "by the wall")
    run(at, "by the wall")


@play
def dump_of_code_that_moves():
    dump, at = Dump(), memory()
    index = dump.load(put(at), "mover")
    dump.load(put(at + SLOT), "bystander")
    for old, new in ((at, at + 2 * SLOT), (at + 2 * SLOT, at + 3 * SLOT)):
        dump.move(index, old, put(new))
        run(new, "mover")
        run(old, None)


@play
def dump_with_damage_in_the_middle():
    dump, at = Dump(), memory()
    dump.load(put(at), "before")
    dump.file.write(struct.pack("<IIQ", 0, 0xFFFFFF00, 1) + b"\xaa" * 99)
    dump.load(put(at + SLOT), "after")
    run(at, "before")
    run(at + SLOT, "after")


@play
def dump_that_a_child_writes_to():
    dump, at = Dump(), memory()
    dump.load(put(at), "inherited")

    def child():
        dump.load(put(at + SLOT), "the child's")
        run(at, "inherited")
        run(at + SLOT, "the child's")

    os.waitpid(in_child(child), 0)
    run(put(at + SLOT), None)


@play
def dump_and_map_together():
    dump, at = Dump(), put(memory())
    while True:  # a line that comes 5 ms after the record, as on a busy machine, is a new name
        began = time.monotonic()
        dump.lines(at, (0, 7, b"app.js"))
        dump.load(at, "as dumped")
        announce(at, "as mapped")
        if time.monotonic() - began < 0.002:
            break
    run(at, "as dumped", place=["app.js", 7])
    announce(at, "only mapped")
    run(at, "only mapped")


# ELF images.


def value_of(symbol, path):
    table = subprocess.check_output(["nm", path], text=True).splitlines()
    return next(int(row.split()[0], 16) for row in table if row.endswith(f" {symbol}"))


def segments(data):
    at, count = struct.unpack_from("<Q", data, 32)[0], struct.unpack_from("<H", data, 56)[0]
    rows = (struct.unpack_from("<IIQQ8xQ", data, at + 56 * index) for index in range(count))
    return [row[1:] for row in rows if row[0] == 1]  # flags, offset, address, size


def offset_of(symbol, path):
    value, loads = value_of(symbol, path), segments(Path(path).read_bytes())
    return next(value - at + offset for _, offset, at, size in loads if 0 <= value - at < size)


def lay_out(path):
    data, base = Path(path).read_bytes(), memory(64 * PAGE, RW)
    for _, offset, address, size in segments(data):
        put(base + address, data[offset : offset + size])
    for flags, _, address, size in segments(data):
        if flags & 1:
            protect(base + address // PAGE * PAGE, address % PAGE + size, RX)
    return base


@play
def image_copied_whole():
    for path in ("alpha.so", "lld/alpha.so"):
        offset, base = offset_of("inner", path), memory(64 * PAGE, RW)
        protect(put(base, Path(path).read_bytes()), 64 * PAGE, RX)
        run(base + offset, "inner", source="anon-elf")


@play
def image_laid_out_by_segment():
    for path in ("far/gamma.so", "lld/alpha.so"):
        name = Path(path).stem
        value, hidden = value_of(name, path), value_of("inner", path)
        run((base := lay_out(path)) + value, name, source="anon-elf")
    run(base + hidden, "inner", may_lack=True)


@play
def image_whose_file_is_found_by_build_id():
    value = value_of("inner", "beta.so")
    run(lay_out("beta.so") + value, "inner", source="anon-elf")


@play
def image_of_an_object_file():
    data = Path("alpha.o").read_bytes()
    at = struct.unpack_from("<Q", data, 40)[0] + 64  # .text is the first section
    offset = struct.unpack_from("<Q", data, at + 24)[0] + value_of("alpha", "alpha.o")
    run(put(memory(4 * PAGE), data) + offset, "alpha", source="anon-elf")


@play
def image_put_deep_in_an_old_arena():
    offset, arena = offset_of("alpha", "alpha.so"), memory(64 << 20)
    time.sleep(0.2)
    run(put(arena + (40 << 20) + 48, Path("alpha.so").read_bytes()) + offset, "alpha")


@play
def image_that_is_slow_to_load():
    offset, data = offset_of("inner", "alpha.so"), Path("alpha.so").read_bytes()
    base = memory(64 * PAGE)
    for size in (PAGE // 8, len(data) - 3000, len(data)):
        put(base, data[:size])
        rest()
    run(base + offset, "inner", may_lack=True)
    run(base + offset, "inner")


@play
def image_written_through_another_view():
    offset = 40 * PAGE + offset_of("alpha", "alpha.so")
    os.ftruncate(fd := os.memfd_create("code"), 64 * PAGE)
    base = memory(64 * PAGE, RX, flags=MAP_SHARED, fd=fd)
    os.pwrite(fd, Path("alpha.so").read_bytes(), 40 * PAGE)
    for _ in range(2):
        run(base + offset, "alpha", source="anon-elf")
    run(announce(base + offset, "said"), "said")


@play
def images_that_take_turns():
    offset, base = offset_of("alpha", "alpha.so"), memory(64 * PAGE, RW)
    for name in ("alpha", "beta", "alpha"):
        protect(base, 64 * PAGE, RW)
        protect(put(base, Path(f"{name}.so").read_bytes()), 64 * PAGE, RX)
        run(base + offset, name)
    protect(base, 64 * PAGE, RW)
    put(base + offset)
    protect(base, 64 * PAGE, RX)
    run(base + offset, None)
    run(put(memory(64 * PAGE, at=base) + offset), None)


@play
def images_that_take_turns_with_no_system_call():
    offset, base = offset_of("alpha", "alpha.so"), memory(64 * PAGE)
    for name in ("alpha", "beta"):
        put(base, Path(f"{name}.so").read_bytes())
        for _ in range(3):
            run(base + offset, name, may_lack=True)


def _text_of(path, name):
    at = ctypes.cast(getattr(ctypes.CDLL(f"./{path}"), name), ctypes.c_void_p).value
    return at, at // PAGE * PAGE


@play
def text_copied_in_place():
    for path in ("alpha.so", "lld/alpha.so"):
        at, page = _text_of(path, "alpha")
        saved = ctypes.string_at(page, PAGE)
        protect(put(memory(prot=RW, at=page), saved), PAGE, RX)
        run(at, "alpha", source="elf")
    os._exit(0)


@play
def text_copied_and_moved_into_place():
    at, page = _text_of("alpha.so", "alpha")
    protect(copy := put(memory(prot=RW), ctypes.string_at(page, PAGE)), PAGE, RX)
    move(copy, to=page)
    run(at, "alpha", source="elf")
    run(move(page) + at - page, "alpha")
    os._exit(0)


@play
def text_copied_onto_a_huge_page():
    at, _ = _text_of("huge.so", "alpha")
    page = at // HUGE * HUGE
    saved = ctypes.string_at(page, HUGE)
    memory(HUGE, RW, page, MAP_PRIVATE | MAP_ANONYMOUS | MAP_HUGETLB)
    protect(put(page, saved), HUGE, RX)
    run(at, "alpha", source="elf")
    os._exit(0)


@play
def text_replaced_by_other_code():
    at, page = _text_of("alpha.so", "alpha")
    memory(at=page)
    run(put(at), None)
    os._exit(0)


def obey():
    """Evaluates each line of its input, and answers with the result."""
    for expression in sys.stdin:
        print(eval(expression) or 0, flush=True)


if __name__ == "__main__":
    os.environ["PLAY"] = sys.argv[1]
    PLAYS.get(sys.argv[1], obey)()
