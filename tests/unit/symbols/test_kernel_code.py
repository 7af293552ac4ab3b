"""Names of kernel modules and BPF programs that come and go, on a made-up kernel."""

import time

from hypothesis import given
from hypothesis import strategies as st

from perfmapd.kernel import system
from perfmapd.model.symbols.kernel_symbols import BPF, KernelSymbol, SymbolEvent
from perfmapd.recorder.binaries.images import ImageBook
from perfmapd.recorder.binaries.kernel_code import KernelCode
from perfmapd.recorder.binaries.kernel_symbols import KernelSymbols
from perfmapd.store.binary_store import BinaryStore
from perfmapd.store.copies import read_table
from perfmapd.store.index import parse_kernel_key, symbol_key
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

    # Between the last reading that has one and the first that has the next, it could be either.
    assert list(map(names, times)) == [["wifi_work"], [], ["disk_work"]]


@given(st.lists(st.sampled_from([0, 64, "list", "lose"]), max_size=25), st.booleans())
def test_generated_code_has_its_own_name_or_none_and_has_it_once_all_is_known(steps, was_loaded):
    symbols, loaded, truths = KernelSymbols(book := ImageBook(), 0), {}, []
    if was_loaded:
        loaded[0] = KernelSymbol(0, 64, BPF, "older")
    is_deaf = False
    for number, step in enumerate([*steps, "list"], 1):
        time_ns = 10 * number
        if step == "lose" and not is_deaf:
            is_deaf, deaf_ns = True, time_ns
        elif step == "list":
            if is_deaf:
                symbols.lose(deaf_ns, time_ns)
            symbols.take_listing(loaded.values(), time_ns)
            is_deaf = False
        elif step != "lose":
            gone = loaded.pop(step, None)
            symbol = gone or loaded.setdefault(
                step, KernelSymbol(step, step + 64, BPF, f"{number}")
            )
            if not is_deaf:
                symbols.take(SymbolEvent(time_ns, symbol, has_gone=bool(gone)))
        truths.append((time_ns + 5, set(map(symbol_key, loaded.values()))))
    images = book.take()
    for time_ns, keys in truths:
        named = {image.key for image in images if image.first_ns <= time_ns <= image.last_ns}
        assert named <= keys
        assert named == keys or ("lose" in steps and time_ns != truths[-1][0])


def test_code_that_is_loaded_over_other_code_takes_its_names_away():
    symbols = KernelSymbols(book := ImageBook(), 0)
    listed = [KernelSymbol(start, start + 64, BPF, "listed") for start in range(0, 320, 64)]
    later = KernelSymbol(100, 256, BPF, "later")
    for time_ns, symbol in (*((1, own) for own in listed), (50, later)):
        symbols.take(SymbolEvent(time_ns, symbol, has_gone=False))
    images = book.take()
    for time_ns, named in ((20, [listed[0], listed[4]]), (60, [listed[0], listed[4], later])):
        keys = {image.key for image in images if image.first_ns <= time_ns <= image.last_ns}
        assert keys == set(map(symbol_key, named))
