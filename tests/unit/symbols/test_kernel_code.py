"""Modules come and go, which a test must not make the real kernel's do."""

import time

from perfmapd.kernel import system
from perfmapd.recorder.binaries.images import ImageBook
from perfmapd.recorder.binaries.kernel_code import KernelCode
from perfmapd.store.binary_store import BinaryStore, read_table
from perfmapd.store.index import parse_kernel_key
from perfmapd.store.syncer import Syncer
from perfmapd.symbols.kallsyms import Namesakes, name_at

CORE = b"ffffffff81000000 T _stext\nffffffff81000400 T _etext\n"
ADDRESS = 0xFFFFFFFFC0001000


def test_modules_that_take_turns_at_an_address_each_have_their_own_time(tmp_path, monkeypatch):
    (tmp_path / "binaries").mkdir()
    book, times = ImageBook(), []
    code = KernelCode(
        BinaryStore(tmp_path, 1 << 20, Syncer()), book, with_kernel=True, with_bpf=False
    )
    for module in ("wifi", "wifi", "disk"):
        line = f"{ADDRESS:x} t {module}_work\t[{module}]\n".encode()
        monkeypatch.setattr(system, "loaded_modules", lambda m=module: {(m, hex(ADDRESS))})
        monkeypatch.setattr(system, "read_kallsyms", lambda line=line: CORE + line)
        code.refresh()
        times.append(time.monotonic_ns())
    images = [image for image in book.take() if image.key.startswith("kernel:")]

    def names(time_ns):
        return [
            name_at(read_table(tmp_path, image.file), ADDRESS, Namesakes())
            for image in images
            if image.first_ns <= time_ns <= image.last_ns
            and parse_kernel_key(image.key)[1] == ADDRESS
        ]

    # Between the last sight of one and the first of the next, it could have been either.
    assert list(map(names, times)) == [["wifi_work"], [], ["disk_work"]]
