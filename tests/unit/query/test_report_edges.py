"""A report neither trips over an odd filter, nor warns of stacks that are not its own."""

import pytest

from perfmapd import Client
from perfmapd.errors import UsageError
from perfmapd.query.context import Context


def test_a_comm_with_half_a_surrogate_pair_is_a_usage_error(state):
    with Client(state_dir=state) as client, pytest.raises(UsageError, match="not valid text"):
        client.ps(comm="\ud800")


def test_fallbacks_among_data_samples_are_told_only_to_a_report_with_cut_stacks(state, monkeypatch):
    def with_fallbacks(context):
        summary = context.latest.summary
        totals = summary.totals._replace(data_samples=10_000, fallback_stacks=10_000)
        return summary._replace(totals=totals)

    monkeypatch.setattr(Context, "latest_summary", property(with_fallbacks))
    with Client(state_dir=state) as client:
        for event, are_cut in (("cpu-clock:u", True), ("page-faults", False)):
            assert {bool(row["truncated"]) for row in client.samples(event=event)} == {are_cut}
            assert client.report(event=event)
            assert any("fell back" in note for note in client.notes) == are_cut
