"""Empties the outbox: tries again, splits what is too large, and counts what is refused."""

import random
import time
from collections import Counter
from collections.abc import Callable
from itertools import count

from perfmapd.errors import PerfmapdError
from perfmapd.push.batch import Batch
from perfmapd.push.formats import Format, Request
from perfmapd.push.outbox import Outbox
from perfmapd.push.transport import Reply, Transport, Verdict

LARGEST = 4_000_000  # bytes, before compression. Receivers of both kinds allow 4 MiB
FIRST_PAUSE_SECONDS, _LONGEST_PAUSE_SECONDS = 1.0, 120.0
_LONGEST_RETRY_AFTER_SECONDS = 3600
_FEW_TRIES, _SHORT_RETRY_AFTER_SECONDS = 5, 300  # for one that is not to wait for ever


def pause_after(tries: int) -> float:
    """Gives seconds that double each time, and differ between the hosts of a fleet."""
    seconds: float = min(FIRST_PAUSE_SECONDS * 2 ** min(tries - 1, 20), _LONGEST_PAUSE_SECONDS)
    return seconds * random.uniform(0.75, 1.25)


class Sender:
    """Sends batches in one format to one backend."""

    def __init__(
        self,
        format: Format,
        transport: Transport,
        labels: dict[str, str],
        retries_forever: bool,
        say: Callable[[str], None],
    ) -> None:
        self.format, self._transport, self._labels = format, transport, labels
        self._retries_forever, self._say = retries_forever, say

    def empty(self, outbox: Outbox, tally: Counter[str]) -> None:
        while waiting := outbox.first():
            id, batch = waiting
            request = self.format.encode(batch, self._labels)
            can_split = len(batch.stacks) > 1
            if can_split and request.plain_size > LARGEST:
                outbox.replace(id, batch.halves())
                continue
            reply = self._deliver(request)
            if can_split and reply.verdict is Verdict.TOO_LARGE:
                outbox.replace(id, batch.halves())
                continue
            outbox.replace(id)
            self._count(batch, reply, tally)

    def _count(self, batch: Batch, reply: Reply, tally: Counter[str]) -> None:
        name = self._transport.name
        if reply.verdict is not Verdict.TAKEN:
            tally.update(rejected_requests=1, rejected_samples=batch.samples)
            what = f"a profile of {batch.measure.type}"
            self._say(f"{name} rejected {what}, which will not be sent again: {reply.text}")
            return
        rejected, message = self.format.complaint(reply.body)
        tally.update(requests=1, samples=batch.samples, rejected_profiles=rejected)
        if rejected:
            what = f"a request only in part, and rejected {rejected} of its profiles"
            self._say(f"{name} took {what}: {self._transport.hide(message)}")
        elif message:
            self._say(f"{name} took a request, with a warning: {self._transport.hide(message)}")

    def _deliver(self, request: Request) -> Reply:
        for tries in count(1):
            reply = self._transport.post(request)
            if reply.verdict not in (Verdict.LATER, Verdict.MISDIRECTED):
                break
            problem = f"cannot push to {self._transport.name}: {reply.text.rstrip('.')}"
            if not self._retries_forever:
                _consider_giving_up(problem, reply, tries)
            asked_seconds = min(reply.retry_seconds, _LONGEST_RETRY_AFTER_SECONDS)
            seconds = max(pause_after(tries), asked_seconds)
            self._say(f"{problem}. Trying again in {seconds:.0f} s")
            time.sleep(seconds)
            self._transport.read_headers()  # a token may have been renewed
        return reply


def _consider_giving_up(problem: str, reply: Reply, tries: int) -> None:
    if reply.verdict is Verdict.MISDIRECTED:
        cure = "Check --to, --format, --headers and --ca-file"
    elif tries >= _FEW_TRIES or reply.retry_seconds > _SHORT_RETRY_AFTER_SECONDS:
        cure = "Try later"
    else:
        return
    raise PerfmapdError(f"{problem}.\n{cure}. Nothing is lost: the next push goes on from here.")
