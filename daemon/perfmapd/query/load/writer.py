"""The process that stores the load of each finished segment that lacks it, and then ends."""

import os
import sys
from contextlib import suppress
from pathlib import Path

from perfmapd.model.mapping import FOREVER
from perfmapd.query.access import Access
from perfmapd.query.context import Context
from perfmapd.query.load.rollups import roll_up
from perfmapd.query.selection import Part, Selection
from perfmapd.store import layout
from perfmapd.store.load_file import STEP_NS, write_load
from perfmapd.store.recording import Recording
from perfmapd.symbols.elf import ElfNamer
from perfmapd.workers.process import SOCKET_FD


def store_loads(directory: Path) -> None:
    with Recording(directory) as recording:
        context = Context(recording, ElfNamer())
        for number in reversed(layout.segment_numbers(directory)):
            folder = layout.segment_folder(directory, number)
            segment = None if (folder / layout.LOAD).exists() else recording.segment(number)
            if segment and segment.summary.ending:
                part = Part(Selection(), segment, Access(context, segment), 0, FOREVER)
                rollup = roll_up(context, part, STEP_NS)
                segment.close()
                with suppress(OSError):  # the segment has expired, or the disk is full
                    if not recording.damage:  # which a query must go on reporting
                        write_load(folder, rollup)
            recording.damage.clear()


def main() -> None:
    with suppress(OSError):  # at the service's memory limit, this goes and the recorder stays
        Path("/proc/self/oom_score_adj").write_text("1000")
    os.nice(19)
    store_loads(Path(sys.argv[1]))
    os.write(SOCKET_FD, b".")


if __name__ == "__main__":
    main()
