"""A perfmapd whose hooks for waits are attached only in every other turn.

It writes a line for each pair of turns to the file `turns`: when the one with the hooks began and
ended, and then the one without. A price twice as high makes up for the budget that it saves.
"""

import os
import runpy
import threading
import time
from importlib.resources import files

from perfmapd.cli.record import main
from perfmapd.recorder.waits import scanners

SETTLE_SECONDS, TURN_SECONDS = 0.025, 0.1  # attaching a hook disturbs every CPU
_BPF = files("perfmapd._bpf")
_attach = runpy.run_path(str(_BPF / "hooks.py"))["attach"]
_SPEC = runpy.run_path(str(_BPF / "waits/spec.py"))
_BTF = runpy.run_path(str(_BPF / "load.py"))["read_btf"]()
_HOOKS = _SPEC["describe"](_SPEC["forms"](_BTF)[0], _BTF)["hooks"]
_AT_EVERY_SWITCH = [hook for hook in _HOOKS if hook[0] in ("resumed", "waking")]


def _turn() -> tuple[float, float]:
    time.sleep(SETTLE_SECONDS)
    began = time.time()
    time.sleep(TURN_SECONDS)
    return began, time.time()


class AlternatingScanner(scanners.BpfScanner):
    def begin(self, pids: set[int]) -> None:
        self._settings = self._settings._replace(price_ns=2 * self._settings.price_ns)
        super().begin(pids)
        threading.Thread(target=self._alternate, daemon=True).start()

    def end(self) -> None:
        """Leaves the hooks to the other thread."""

    def _alternate(self) -> None:
        links = [self._fds.pop(f"hook:{name}") for name, _, _ in _AT_EVERY_SWITCH]
        with open("turns", "w") as turns:
            while True:
                hooked = _turn()
                for link in links:
                    os.close(link)
                print(*hooked, *_turn(), file=turns, flush=True)
                links = [_attach(kind, self._fds[name], at) for name, kind, at in _AT_EVERY_SWITCH]


if __name__ == "__main__":
    vars(scanners)["BpfScanner"] = AlternatingScanner
    main()
