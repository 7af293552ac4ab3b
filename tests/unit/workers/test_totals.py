"""The table of counters, and the places that must agree with it."""

import re

from harness import ROOT
from perfmapd.query.rows.status import CountsRow
from perfmapd.store.totals import COUNTERS, LOSSES, Totals


def test_the_socket_and_the_typed_row_have_every_counter():
    interface = (ROOT / "daemon/perfmapd/service/io.perfmapd.varlink").read_text()
    status = interface.partition("method Status()")[2].partition("\n)")[0]
    assert COUNTERS.keys() <= set(re.findall(r"(\w+): int", status))
    assert COUNTERS.keys() == CountsRow.__annotations__.keys()


def test_the_manual_gives_every_counter_and_cause_of_loss_with_its_unit():
    manual = (ROOT / "docs/losses.md").read_text()
    for name, about in (COUNTERS | LOSSES).items():
        assert f"| `{name}` | {about.unit} |" in manual


def test_totals_add_up_and_keep_the_causes_that_are_zero():
    one = Totals(samples=2, lost={"dropped": 0, "map_ring": 1}, worker_failures={"pruner": 1})
    other = Totals(samples=3, lost={"map_ring": 4}, worker_failures={"syncer": 2})
    assert one.plus(other) == Totals(
        samples=5, lost={"dropped": 0, "map_ring": 5}, worker_failures={"pruner": 1, "syncer": 2}
    )
