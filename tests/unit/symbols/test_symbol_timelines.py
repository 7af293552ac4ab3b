"""A made-up runtime maps, names and overwrites one address, and is watched more or less closely."""

from hypothesis import given, settings
from hypothesis import strategies as st

from perfmapd.model.allocations import allocations_of, bind, index_at
from perfmapd.model.changes import Change, Kind
from perfmapd.model.symbols import symbol_timeline
from perfmapd.model.symbols.jit_symbols import JITDUMP, PERF_MAP, REWRITTEN_MAP, JitSymbol
from perfmapd.model.symbols.symbol_timeline import SymbolTimeline

MS = 1_000_000


def line(since, seen, name, source=PERF_MAP):
    return JitSymbol(0, 64, int(since * MS), int(seen * MS), source, name)


def mapped(time, kind=Kind.MMAP, perms=5):
    return Change(int(time * MS), kind, 0, 4096, 0, perms, b"")


def names(changes, jit_symbols, times, exit_time=999):
    allocations = allocations_of(None, changes, 0)
    bound = bind(allocations, jit_symbols, exit_time * MS)
    results = (
        SymbolTimeline(bound.get(index_at(allocations, t * MS), [])).at(t * MS) for t in times
    )
    return [result.jit_symbol and result.jit_symbol.name for result in results]


@settings(max_examples=500)
@given(st.lists(st.tuples(st.sampled_from(["map", "name", "dump"]), st.booleans()), max_size=14))
def test_a_name_is_right_or_missing_and_is_there_if_we_looked_in_time(steps):
    changes, jit_symbols, truths = [mapped(1)], [], []
    unseen, looked, truth, is_prompt = [], 2, None, True
    for number, (step, looks) in enumerate([*steps, ("look", True)], 1):
        time, name = 10 * number, b"f%d" % number
        if step == "map":
            changes.append(mapped(time))
            truth = None
        elif step == "name":
            unseen.append(truth := name)
        elif step == "dump" and not unseen:
            jit_symbols.append(line(time, time, truth := name, JITDUMP))
        if looks:
            jit_symbols += (line(looked, time + 1, name) for name in unseen)
            unseen, looked = [], time + 8
        is_prompt &= looks
        truths.append((time + 5, truth))
    found = names(changes, jit_symbols, [time for time, _ in truths])
    # Where the truth is no name, a later line may be backdated, as for a map written at exit.
    assert all(
        name in (truth, None) for name, (_, truth) in zip(found, truths, strict=True) if truth
    )
    if is_prompt and "dump" not in (step for step, _ in steps):
        assert all(name for name, (_, truth) in zip(found, truths, strict=True) if truth)


def test_a_late_line_reaches_back_to_the_birth_of_its_memory_and_no_further():
    assert names([mapped(1), mapped(20)], [line(50, 51, b"a")], [10, 30, 60]) == [None, b"a", b"a"]


def test_a_jitdump_does_not_reach_back():
    assert names([mapped(1)], [line(50, 50, b"a", JITDUMP)], [49, 50]) == [None, b"a"]


def test_memory_that_never_ran_is_no_rival():
    assert names([mapped(1, perms=1), mapped(20)], [line(2, 30, b"a")], [25]) == [b"a"]


def test_a_line_that_may_be_of_either_memory_names_neither():
    assert names([mapped(1), mapped(20)], [line(10, 30, b"a")], [5, 40]) == [None, None]


def test_a_line_in_the_same_instant_as_the_mapping_is_of_the_new_memory():
    lines = [line(2, 3, b"a"), line(19.8, 20.2, b"b")]
    assert names([mapped(1), mapped(20)], lines, [10, 30]) == [b"a", b"b"]


def test_memory_with_no_name_costs_its_successors_nothing():
    lines = [line(19.8, 20.2, b"a"), line(39.8, 40.2, b"b")]
    assert names([mapped(1), mapped(20), mapped(40)], lines, [10, 30, 50]) == [None, b"a", b"b"]


def test_a_runtime_that_names_code_as_it_unmaps_it_is_found_out():
    lines = [line(19.8, 20.2, b"a"), line(40.3, 40.6, b"b"), line(60, 60.3, b"c")]
    assert names([mapped(1), mapped(20), mapped(40)], lines, [10, 30, 50], 61) == [None] * 3


def test_between_two_snapshots_that_differ_there_is_no_name():
    lines = [
        line(9, 10, b"a"),
        line(19, 20, b"a", REWRITTEN_MAP),
        line(29, 30, b"b", REWRITTEN_MAP),
    ]
    found = names([mapped(1)], symbol_timeline.as_snapshots(lines), [5, 15, 25, 35])
    assert found == [b"a", b"a", None, b"b"]


def test_a_child_has_no_name_where_its_parents_changed_about_the_fork():
    lines = [line(1, 2, b"a"), line(9, 11, b"b"), line(20, 21, b"c")]
    inherited = [symbol_timeline.inherited(lines, fork * MS) for fork in (5, 10, 15, 20.1)]
    assert [names([mapped(1)], own, [30]) for own in inherited] == [[b"a"], [None], [b"b"], [b"b"]]
