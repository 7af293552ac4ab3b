"""JIT code that is replaced with nothing said must not keep its name."""

import time

import pytest

from harness import NO_PROBE, SHORT_SEGMENTS, now, wait_until

# Each fills a slot with enough bytes to be told from the others.
FIRST, SECOND = "bytes(range(1, 65))", "bytes(range(101, 165))"
PATCHED = "bytes(range(1, 64)) + b'x'"
PAST_COPYING = "time.sleep(0.15)"


def named_code(runtime, recorder, kind, protection="RWX"):
    at = runtime.do("memory(3 * PAGE, 0) + PAGE")
    runtime.do(f"unmap({at} + PAGE) or put(memory(at={at}), {FIRST})")
    runtime.do(f"protect({at}, PAGE, {protection})")
    runtime.do(f"announce({at}, 'old')" if kind == "map" else f"Dump().load({at}, 'old', {FIRST})")
    assert runtime.name(recorder, at)["symbol"] == "old"
    runtime.do(PAST_COPYING)
    return at


def assert_stale(runtime, recorder, at):
    row = runtime.name(recorder, at)
    assert row["symbol"] is None
    assert "may have been replaced" in row["reason"]


def name_at(runtime, recorder, at, moment):
    return runtime.name(recorder, at, "--at", moment)["symbol"]


@pytest.mark.parametrize("kind", ["map", "dump"])
@pytest.mark.parametrize(
    "replacement",
    [
        "put(memory(prot=RW, at={at}), {code}) and protect({at}, PAGE, RX)",
        "put(memory(2 * PAGE, at={at}), {code})",
    ],
)
def test_without_the_probe_new_memory_does_not_take_the_old_names(
    record, runtime, kind, replacement
):
    recorder = record(*NO_PROBE, "--pid", runtime.pid).begun()
    at, before = named_code(runtime, recorder, kind), now()
    runtime.do(f"unmap({at}) or " + replacement.format(at=at, code=PATCHED))
    assert_stale(runtime, recorder, at)
    assert name_at(runtime, recorder, at, before) == "old"
    runtime.do(f"announce({at}, 'new')")
    assert runtime.name(recorder, at)["symbol"] == "new"


@pytest.mark.parametrize("kind", ["map", "dump"])
def test_without_the_probe_code_that_is_still_there_keeps_its_name(record, runtime, kind):
    recorder = record(*NO_PROBE, "--pid", runtime.pid).begun()
    at = named_code(runtime, recorder, kind, "RX")
    runtime.do(f"protect({at}, PAGE, RW) or protect({at}, PAGE, RX)")
    assert runtime.name(recorder, at)["symbol"] == "old"


def test_without_the_probe_a_few_bytes_do_not_prove_that_memory_is_the_same(record, runtime):
    recorder = record(*NO_PROBE, "--pid", runtime.pid).begun()
    at = runtime.do("announce(put(memory()), 'old')")
    runtime.do(PAST_COPYING)
    runtime.do(f"unmap({at}) or put(memory(prot=RW, at={at})) and protect({at}, PAGE, RX)")
    assert_stale(runtime, recorder, at)


def test_without_the_probe_a_name_stays_stale_in_later_segments(record, runtime):
    recorder = record(*NO_PROBE, "--pid", runtime.pid, prefix=SHORT_SEGMENTS).begun()
    at = named_code(runtime, recorder, "map")
    runtime.do(f"put(memory(prot=RW, at={at}), {PATCHED}) and protect({at}, PAGE, RX)")
    count = len(list(recorder.state.glob("segments/*")))
    wait_until(lambda: len(list(recorder.state.glob("segments/*"))) > count + 1)
    assert_stale(runtime, recorder, at)


def test_without_the_probe_code_that_is_moved_over_loses_its_name(record, runtime):
    recorder = record(*NO_PROBE, "--pid", runtime.pid).begun()
    at = named_code(runtime, recorder, "map")
    other = runtime.do(f"put(memory(), {PATCHED})")
    runtime.do(f"move({other}, to={at})")
    wait_until(lambda: runtime.name(recorder, at)["symbol"] is None)


def test_without_the_probe_a_line_does_not_reach_back_to_other_memory(record, runtime):
    recorder = record(*NO_PROBE, "--pid", runtime.pid).begun()
    at, before = runtime.do("put(memory())"), now()
    runtime.do(f"put(memory(prot=RW, at={at})) and protect({at}, PAGE, RX)")
    runtime.do(f"announce({at}, 'new')")
    assert runtime.name(recorder, at)["symbol"] == "new"
    assert name_at(runtime, recorder, at, before) is None


@pytest.mark.parametrize("kind", ["map", "dump"])
def test_overwritten_code_loses_its_name_and_patched_code_keeps_it(record, runtime, kind):
    recorder = record("--pid", runtime.pid).begun()
    at = named_code(runtime, recorder, kind)
    runtime.do(f"put({at}, {PATCHED})")
    time.sleep(1.5)  # for a check or two
    assert runtime.name(recorder, at)["symbol"] == "old"
    runtime.do(f"put({at}, {SECOND})")
    overwritten = now()
    wait_until(lambda: runtime.name(recorder, at)["symbol"] is None)
    assert name_at(runtime, recorder, at, overwritten) is None


def test_a_jitdump_shows_which_code_was_replaced_before_the_recording(record, runtime):
    at = runtime.do(f"put(memory(), {FIRST} + {SECOND})")
    runtime.do(f"len([d.load({at} + 64 * n, 'old', {FIRST}) for d in [Dump()] for n in (0, 1)])")
    recorder = record("--pid", runtime.pid).begun()
    wait_until(lambda: runtime.name(recorder, at + 64)["symbol"] is None)
    assert runtime.name(recorder, at)["symbol"] == "old"


@pytest.mark.parametrize("ending", ["flush", "kill"])
def test_a_record_in_v8s_buffer_leaves_no_stale_name(record, runtime, ending):
    recorder = record("--pid", runtime.pid).begun()
    at = runtime.do(f"put(memory(), {FIRST} * 2)")
    runtime.do("globals().update(dump=Dump(is_buffered=True, padding=0xDEADBEEF))")
    runtime.do(f"dump.load({at}, 'old', {FIRST}) and dump.load({at + 64}, 'kept', {FIRST})")
    runtime.do("dump.file.flush()")
    assert runtime.name(recorder, at)["symbol"] == "old"
    runtime.do(f"put({at}, {PATCHED}) and dump.load({at}, 'new', {PATCHED})")
    replaced = now()
    assert_stale(runtime, recorder, at)
    assert runtime.name(recorder, at + 64)["symbol"] == "kept"
    if ending == "flush":
        runtime.do("dump.file.flush()")
    else:
        runtime.do("os.write(dump.file.fileno(), bytes(4) + b'torn')")
    runtime.process.kill()
    recorder.wait()
    assert name_at(runtime, recorder, at, replaced) == ("new" if ending == "flush" else None)
    assert name_at(runtime, recorder, at + 64, replaced) == "kept"
