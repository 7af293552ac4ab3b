"""Who must give up history, and how long the disk is forecast to last."""

from collections import Counter

import pytest

from perfmapd.store.retention.shares import JOURNALS, forecast, over_their_share

SIZE = 3200


@pytest.mark.parametrize(
    ("held", "over"),
    [
        ({0: 200, 1: 201, JOURNALS: 100}, {1}),
        ({0: 10, JOURNALS: 101}, {JOURNALS}),
        ({0: 10} | dict.fromkeys(range(1, 6), 190), {1, 2, 3, 4, 5}),
        ({0: 40} | dict.fromkeys(range(1, 5), 190), set()),
    ],
)
def test_each_user_has_a_sixteenth_and_all_together_a_quarter(held, over):
    assert over_their_share(held, SIZE) == over


def test_history_that_fits_its_share_reaches_as_far_as_the_samples():
    samples, history = forecast(1000, 100, Counter({0: 5}), 2800, SIZE)
    assert samples == history == pytest.approx(28_000, rel=0.01)


def test_a_flood_shortens_its_own_history_and_costs_the_samples_only_its_share():
    samples, history = forecast(1000, 1100, Counter({0: 5, 7: 1000}), 2800, SIZE)
    assert (samples, history) == pytest.approx((26_000, 200), rel=0.01)
