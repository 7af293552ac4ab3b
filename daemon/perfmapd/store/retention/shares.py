"""Decides whose history of data mappings goes first, and forecasts how long the disk will last."""

from collections import Counter
from collections.abc import Mapping
from typing import NamedTuple

JOURNALS = -1  # in the place of a uid
# What is left alone in a full recording, as shares of its largest size.
_JOURNALS_SHARE, _USERS_SHARE, _ALL_USERS_SHARE = 1 / 32, 1 / 16, 1 / 4
_LONGEST_SECONDS = 1e10


def over_their_share(held: Mapping[int, float], max_size: int) -> set[int]:
    """Lists who must give up their oldest history before anybody's samples go."""
    kept = _within_shares(held, max_size)
    return {holder for holder, size in held.items() if size > kept[holder]}


def _within_shares(held: Mapping[int, float], max_size: int) -> dict[int, float]:
    """Cuts each holding to its share. If users are many, the largest get equal and less."""
    kept = {JOURNALS: min(held.get(JOURNALS, 0), max_size * _JOURNALS_SHARE)}
    users = sorted(held.keys() - {JOURNALS}, key=held.__getitem__)
    room = max_size * _ALL_USERS_SHARE
    for count, uid in enumerate(users):
        kept[uid] = min(held[uid], max_size * _USERS_SHARE, room / (len(users) - count))
        room -= kept[uid]
    return kept


class Forecast(NamedTuple):
    """How many seconds a full recording will reach back."""

    samples: float
    history: float  # that of the user who makes most


def forecast(seconds: float, size: int, held: Counter[int], room: float, max_size: int) -> Forecast:
    """Supposes that segments go on as some that took `size` bytes in so many seconds.

    `held` is the part of that which can go before the samples, and `room` is for all segments.
    """
    lasting = max(size - held.total(), 1) / seconds

    def kept(reach: float) -> dict[int, float]:
        return _within_shares({who: n / seconds * reach for who, n in held.items()}, max_size)

    low, high = 0.0, _LONGEST_SECONDS
    while high - low > max(high / 1000, 1):
        middle = (low + high) / 2
        fits = lasting * middle + sum(kept(middle).values()) <= room
        low, high = (middle, high) if fits else (low, middle)
    shares = kept(low)
    reaches = [shares[who] / n * seconds for who, n in held.items() if n and who != JOURNALS]
    return Forecast(low, min([low, *reaches]))
