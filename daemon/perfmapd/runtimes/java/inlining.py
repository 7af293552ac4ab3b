"""Finds which inlined method an instruction is in, though a JVM notes that only here and there.

It notes the scope of each call and each safepoint poll, which are called stops here. The next stop
in memory may be in another branch altogether. But code on a path between two stops is within
whatever methods both are in, so the flow of control is followed to the stops before and after.
"""

from collections.abc import Callable

from perfmapd.runtimes.java.flow import Flow, Stop

# From the compiled method inwards: each method's address, and the index of its bytecode.
Scope = tuple[tuple[int, int], ...]


def _shared_depth(before: Stop, earlier: Scope, after: Stop, later: Scope) -> int:
    """Counts the methods that the path from one stop to another stays within."""
    depth = 1
    while (
        depth < min(len(earlier), len(later))
        and earlier[depth - 1] == later[depth - 1]
        and earlier[depth][0] == later[depth][0]
    ):
        depth += 1
    # A path that goes backwards has gone round a loop. Only a poll shows whose loop that is.
    goes_forwards = before != after and earlier[depth - 1][1] <= later[depth - 1][1]
    has_poll = (before.is_poll and len(earlier) == depth) or (after.is_poll and len(later) == depth)
    return depth if goes_forwards or has_poll else 1


def scope_between(flow: Flow, offset: int, scope_of: Callable[[Stop], Scope]) -> Scope:
    """Gives the deepest scope that an instruction is known to be in, or () if no stop follows it.

    The innermost method's bytecode is that of a stop which follows.
    """
    befores = [(stop, scope_of(stop)) for stop in flow.stops_before(offset)]
    deepest: Scope = ()
    for after in flow.stops_after(offset):
        later = scope_of(after)
        depth = max((_shared_depth(*before, after, later) for before in befores), default=1)
        if depth > len(deepest):
            deepest = later[:depth]
    return deepest
