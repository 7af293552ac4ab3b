"""Finds which of many lifetimes overlap a time, for a space that is asked about again and again."""

from bisect import bisect_right

from perfmapd.model.mapping import Lifetime

_LEAST_STRIDE = 16


class LifeTable:
    """Lifetimes in order of birth, with a list now and then of those that were alive."""

    def __init__(self, lives: list[Lifetime]) -> None:
        self._lives = lives = sorted(lives, key=lambda life: life.mapping.born_ns)
        self._births = [life.mapping.born_ns for life in lives]
        self._marks: list[int] = []  # places in `_lives`
        self._alive: list[list[Lifetime]] = []  # the earlier ones that outlast the birth at each
        alive: list[Lifetime] = []
        at = 0
        while at < len(lives):
            alive = [life for life in alive if life.died_ns > self._births[at]]
            self._marks.append(at)
            self._alive.append(alive)
            stride = max(len(alive), _LEAST_STRIDE)
            alive, at = alive + lives[at : at + stride], at + stride

    def between(self, since_ns: int, until_ns: int) -> list[Lifetime]:
        """Lists those that were alive at some time between the two."""
        if not (born := bisect_right(self._births, until_ns)):
            return []
        earlier = min(bisect_right(self._births, since_ns), born)
        mark = max(bisect_right(self._marks, earlier - 1) - 1, 0)
        near = self._alive[mark] + self._lives[self._marks[mark] : born]
        return [life for life in near if life.died_ns > since_ns]
