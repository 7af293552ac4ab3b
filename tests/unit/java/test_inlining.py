"""Which inlined method an instruction is in, by the calls and polls around it."""

from hypothesis import given
from hypothesis import strategies as st

from perfmapd.runtimes.java.flow import Flow, Stop
from perfmapd.runtimes.java.inlining import scope_between

OUTER, FIRST, SECOND = 0x100, 0x200, 0x300
NOWHERE, LEAVES = -1, -2


def branch(offset, target):
    return offset, target, True, 0


def jump(offset, target):
    return offset, target, False, 0


def rise(offset, size):
    return offset, NOWHERE, True, size


def methods_at(offset, calls, polls=(), others=()):
    scopes = {Stop(at, False): scope for at, scope in dict(calls).items()}
    scopes |= {Stop(at, True): scope for at, scope in dict(polls).items()}
    return [method for method, _ in scope_between(Flow(scopes, others), offset, scopes.get)]


def within(method, index, at=1):
    return (OUTER, at), (method, index)


def test_code_between_two_calls_of_one_inlined_method_is_in_it():
    assert methods_at(15, {10: within(FIRST, 2), 20: within(FIRST, 8)}) == [OUTER, FIRST]


def test_code_between_two_inlined_methods_is_given_to_neither():
    assert methods_at(15, {10: within(FIRST, 2), 20: within(SECOND, 2, at=5)}) == [OUTER]
    assert methods_at(15, {10: within(FIRST, 2), 20: within(FIRST, 8, at=5)}) == [OUTER]


def test_the_next_call_in_memory_is_passed_over_if_it_is_in_another_branch():
    calls = {10: within(FIRST, 2), 30: within(SECOND, 2, at=5), 50: within(FIRST, 8)}
    assert methods_at(15, calls, others=[jump(20, 45)]) == [OUTER, FIRST]


def test_a_loop_is_an_inlined_methods_only_if_it_has_that_methods_poll():
    stop, loop = {20: within(FIRST, 8)}, [branch(30, 12)]
    assert methods_at(15, {}, stop, loop) == [OUTER, FIRST]
    assert methods_at(15, stop, {}, loop) == [OUTER]


def test_what_a_slow_path_has_pushed_is_found_from_what_it_will_pop():
    flow = Flow([Stop(60, False)], [rise(10, -8), rise(20, -8), rise(30, 16), jump(40, 55)])
    assert [flow.pushed_at(offset, 32) for offset in (5, 15, 25, 35)] == [0, 8, 16, 0]
    leaving = Flow([], [rise(10, 8), rise(20, 32), jump(30, LEAVES)])
    assert [leaving.pushed_at(offset, 32) for offset in (5, 15, 25)] == [8, 0, None]


OFFSETS = st.integers(0, 60)
SCOPES = st.lists(st.tuples(st.integers(1, 3), st.integers(0, 3)), min_size=1, max_size=4)
MARKS = st.tuples(OFFSETS, st.integers(LEAVES, 70), st.booleans(), st.integers(-64, 64))


@given(st.dictionaries(st.builds(Stop, OFFSETS, st.booleans()), SCOPES), st.lists(MARKS), OFFSETS)
def test_any_flow_gives_part_of_a_scope_that_the_jvm_noted(scopes, others, offset):
    flow = Flow(scopes, others)
    scope = list(scope_between(flow, offset, lambda stop: tuple(scopes[stop])))
    assert not scope or scope in (noted[: len(scope)] for noted in scopes.values())
    assert (flow.pushed_at(offset, 16) or 0) >= 0
