"""The sorted set of ranges, against a model that is kept page by page."""

import random

import pytest

from perfmapd.model import ranges
from perfmapd.model.packed.leaves import PackedRows
from perfmapd.model.ranges import Ranges

PAGES = 400


def cut(item, start, end):
    return start, end, item[2]


def pages_of(items):
    return {page: item[2] for item in items for page in range(item[0], item[1])}


@pytest.mark.parametrize("seed", range(20))
def test_copies_that_share_leaves_each_agree_with_a_model_of_their_own(seed, monkeypatch):
    # Small leaves, so that they are split, joined and straddled all the time.
    monkeypatch.setattr(ranges, "_FULL", 6)
    monkeypatch.setattr(ranges, "_SPARSE", 2)
    chance, family = random.Random(seed), [(Ranges(), {})]
    for step in range(600):
        held, model = chance.choice(family)
        if chance.random() < 0.02:
            family.append((held.copy(), dict(model)))
        if chance.random() < 0.1:
            chance.choice(family)[0].pack(PackedRows.of)
        if chance.random() < 0.01:
            family.append((Ranges.of(list(held)), dict(model)))
        start = chance.randrange(PAGES)
        end = start + 1 + chance.randrange(chance.choice([2, 2, 4, 4, 10, 100]))
        item = (start, end, step) if chance.random() < 0.7 else None
        overlapping = list(held.within(start, end))
        assert overlapping == [old for old in held if old[0] < end and old[1] > start]
        assert list(held.swap(start, end, item, cut)) == overlapping
        for page in range(start, end):
            model.pop(page, None)
        model |= pages_of(filter(None, [item]))
        assert pages_of(held) == model
    for held, model in family:
        items = list(held)
        assert items == sorted(items)
        assert sum(end - start for start, end, _ in items) == len(model)
        assert {p: found[2] for p in range(PAGES + 101) if (found := held.find(p))} == model


def test_a_copy_shares_all_but_the_leaves_that_it_changes():
    held = Ranges()
    for page in range(0, 20_000, 2):
        held.swap(page, page + 1, (page, page + 1, 0), cut)
    twin = held.copy()
    twin.swap(5000, 5001, None, cut)
    own = [mine is not theirs for mine, theirs in zip(twin._leaves, held._leaves, strict=True)]
    assert sum(own) == 1 < len(own)
