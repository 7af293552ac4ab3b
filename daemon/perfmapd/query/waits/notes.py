"""What an answer about waits must say of how they were recorded."""

from collections.abc import Iterator, Sequence

from perfmapd.model.units import LOWEST_THRESHOLD_NS
from perfmapd.store.summary import Summary
from perfmapd.times import format_duration


def without_bpf(samples_kernel: bool) -> str:
    """Says what waits lack when they are worked out from switches, and the cure."""
    if not samples_kernel:
        return (
            "Waits have lengths and no stacks. Those need sudo, CAP_PERFMON or "
            "`sysctl kernel.perf_event_paranoid=1`"
        )
    return (
        "Waits have no wakers and no Python frames, `sleeping` includes the disk and the queue for "
        "a CPU, and one from before the recording has no stack. Record with sudo and bcc"
    )


def notes_on_waits(summaries: Sequence[Summary]) -> Iterator[str]:
    """Yields the notes for a window, which has these segments."""
    if not all(summary.setup.wait_source for summary in summaries):
        yield "part of this time was recorded without --off-cpu, and is left out"
    for setup in (summary.setup for summary in summaries):
        if setup.wait_source == "switches":
            yield f"there was no BPF. {without_bpf(setup.samples_kernel)}"
    highest_ns = max((summary.wait_threshold_ns for summary in summaries), default=0)
    if highest_ns > LOWEST_THRESHOLD_NS:
        yield (
            f"to keep to the budget, waits of up to {format_duration(highest_ns)} were sampled at "
            "times, and not each recorded. Totals are unbiased"
        )
