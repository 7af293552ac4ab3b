"""A segment's summary: its checksum, and the clock syncs that place a window in it."""

from hypothesis import given
from hypothesis import strategies as st

from perfmapd.model.events import ClockSync
from perfmapd.query.moments import Moment, stretches
from perfmapd.store import layout
from perfmapd.store.summary import Ending, Summary, read_summary, write_summary
from perfmapd.store.totals import Totals
from stored import SETUP

SUMMARY = Summary(
    SETUP._replace(data_events=[], zones=[]), 1, [ClockSync(0, 5, 0)], 0, 99, 7, Totals()
)


@given(st.integers(0, 900), st.binary(min_size=1, max_size=4))
def test_a_damaged_summary_is_none_or_right(tmp_path_factory, at, junk):
    folder, summary = tmp_path_factory.mktemp("segment"), SUMMARY._replace(ending=Ending.PAUSED)
    write_summary(folder, SUMMARY)
    size = (path := folder / layout.SUMMARY).stat().st_size
    write_summary(folder, summary)
    assert (read_summary(folder), path.stat().st_size) == (summary, size)
    path.write_bytes(path.read_bytes()[:at] + junk + path.read_bytes()[at + len(junk) :])
    assert read_summary(folder) in (None, summary)


times = st.integers(0, 99)


@given(st.dictionaries(times, st.integers(-60, 60), min_size=1, max_size=4), times, times)
def test_a_window_is_the_times_at_which_the_wall_clock_was_within_it(steps, since, length):
    summary = SUMMARY._replace(clock_syncs=[ClockSync(ns, steps[ns], 0) for ns in sorted(steps)])
    found = stretches(summary, Moment(since), Moment(since + length))
    chosen = [ns for low, high in found for ns in range(low, min(high + 1, 100))]
    assert chosen == [ns for ns in range(100) if since <= summary.wall_ns(ns) <= since + length]
