"""What one request holds, whatever its format."""

import json
from collections.abc import Iterable
from typing import NamedTuple

from perfmapd.numbered import Numbered


class Measure(NamedTuple):
    """What a sample's value is, in pprof's words."""

    type: str
    unit: str
    period_type: str


class Frame(NamedTuple):
    """A named frame. Its binary is empty if it has none, as one of Python's has not."""

    name: str
    file: str
    line: int
    kind: str
    binary: str


class Owner(NamedTuple):
    """Whose some samples are. What is not known is empty."""

    service: str
    process: str
    unit: str
    container_id: str
    container: str  # its name, which like the next three is Kubernetes's
    pod: str
    pod_uid: str
    namespace: str
    command_line: str
    state: str  # of a wait


class Stack(NamedTuple):
    """The sum of one owner's samples that have one stack. Both go by number within the batch."""

    owner: int
    frames: tuple[int, ...]  # leaf first
    samples: int
    value: int


class Batch(NamedTuple):
    """Some stacks of one measure and one window."""

    measure: Measure
    host: str
    since_wall_ns: int
    until_wall_ns: int
    frames: list[Frame]
    owners: list[Owner]
    stacks: list[Stack]

    @property
    def samples(self) -> int:
        return sum(stack.samples for stack in self.stacks)

    @property
    def period(self) -> int:
        """The mean value of a sample. Backends refuse a period of 0."""
        value = sum(stack.value for stack in self.stacks if stack.samples)
        return max(value // max(self.samples, 1), 1)

    def only(self, stacks: Iterable[Stack]) -> "Batch":
        """Gives a batch of these stacks, with no frame or owner that they do not use."""
        frames: Numbered[int] = Numbered()
        owners: Numbered[int] = Numbered()
        renumbered = [
            Stack(owners[owner], tuple(map(frames.__getitem__, own)), samples, value)
            for owner, own, samples, value in stacks
        ]
        return self._replace(
            frames=[self.frames[number] for number in frames],
            owners=[self.owners[number] for number in owners],
            stacks=renumbered,
        )

    def halves(self) -> list["Batch"]:
        middle = len(self.stacks) // 2
        return [self.only(self.stacks[:middle]), self.only(self.stacks[middle:])]

    def encode(self) -> str:
        return json.dumps(self, separators=(",", ":"))

    @classmethod
    def decode(cls, text: str) -> "Batch":
        measure, host, since_wall_ns, until_wall_ns, frames, owners, stacks = json.loads(text)
        return cls(
            Measure._make(measure),
            host,
            since_wall_ns,
            until_wall_ns,
            list(map(Frame._make, frames)),
            list(map(Owner._make, owners)),
            [Stack(owner, tuple(own), samples, value) for owner, own, samples, value in stacks],
        )
