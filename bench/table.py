"""Runs rivals in turn, and prints each figure's median, range and ratios."""

import statistics
from collections.abc import Callable, Mapping

Figures = dict[str, float]
OURS = "perfmapd"


def _number(value: float) -> str:
    return f"{value:,.0f}" if abs(value) >= 1000 else f"{value:.4g}"


def _format(values: list[float]) -> str:
    median, least, most = map(_number, (statistics.median(values), min(values), max(values)))
    return median if least == most else f"{median} ({least} to {most})"


def show(title: str, results: Mapping[str, list[Figures]]) -> None:
    """Prints a table of figures.

    Each of ours gets its ratio to each of the others. With no other, all go by the first.
    """
    print(f"\n{title}")
    peers = [name for name in results if not name.startswith(OURS)] or list(results)[:1]
    for figure in dict.fromkeys(key for runs in results.values() for run in runs for key in run):
        print(f"  {figure}")
        values = {name: [r[figure] for r in runs if figure in r] for name, runs in results.items()}
        medians = {name: statistics.median(found) for name, found in values.items() if found}
        for name, median in medians.items():
            bases = [peer for peer in peers if medians.get(peer) and name not in peers]
            ratios = ", ".join(f"{median / medians[peer]:.4g} of {peer}" for peer in bases)
            print(f"    {name:28}{_format(values[name]):36}{ratios}".rstrip(), flush=True)


def compare(title: str, runs: int, rivals: Mapping[str, Callable[[], Figures]]) -> None:
    """Runs the rivals in turn, and prints their figures.

    Another goes first each time, so that a slow spell of the machine's falls on all alike.
    """
    results: dict[str, list[Figures]] = {name: [] for name in rivals}
    names = list(rivals)
    for run in range(runs):
        for name in names[run % len(names) :] + names[: run % len(names)]:
            results[name].append(rivals[name]())
    show(title, results)
