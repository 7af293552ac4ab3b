"""The sizes of rings and of the stack copies that they must hold."""

from hypothesis import given
from hypothesis import strategies as st

from perfmapd.kernel.perf.stack_plan import StackPlan


@given(
    st.sampled_from([1 << 10, 8 << 10, 32 << 10, 65528]),
    st.floats(0.001, 1e6),
    st.booleans(),
    st.integers(1, 1024),
    st.integers(12, 30),
)
def test_rings_keep_to_their_limits_and_always_hold_several_copies(size, rate, fixed, cpus, bits):
    plan = StackPlan(size, rate, fixed)
    usual = plan.ring_size(cpus)
    assert usual.bit_count() == 1
    assert usual <= min(16 << 20, max((64 << 20) // cpus, 1 << 20))
    if fitted := plan.fitted_to(1 << bits):
        assert 8 * fitted.size <= 1 << bits
        assert fitted.size == size or (not fixed and 8 << 10 <= fitted.size < size)
    else:
        assert 1 << bits < 8 * size


def test_the_usual_rate_needs_no_fallback_events():
    plan = StackPlan(32 << 10, 99, False)
    assert not plan.may_overflow(plan.ring_size(64))
    assert plan._replace(rate=4000).may_overflow(plan.ring_size(64))


def test_any_number_of_cpus_keeps_whole_copies():
    plan = StackPlan(32 << 10, 99, False)
    assert plan.fitted_to(plan.ring_size(1024)) == plan
    assert not plan.may_overflow(plan.ring_size(1024))
