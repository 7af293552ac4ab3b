"""The reader of BTF, on the running kernel's and on malformed input."""

import importlib
import struct
from contextlib import suppress
from pathlib import Path

from hypothesis import given
from hypothesis import strategies as st

from harness import require

Btf = importlib.import_module("perfmapd._bpf.btf").Btf


def test_btf_gives_the_offsets_that_the_abi_fixes():
    require(Path("/sys/kernel/btf/vmlinux").exists(), "needs a kernel with BTF")
    btf = Btf(Path("/sys/kernel/btf/vmlinux").read_bytes())
    assert (btf.offset("list_head", "prev"), btf.offset("timespec64", "tv_nsec")) == (8, 8)
    assert btf.offset("perf_event_attr", "sample_freq") == 16  # in a nameless union
    assert btf.tracepoint_arguments("sys_enter") == 2
    assert btf.parameters("find_vma") == ["mm", "addr"]
    assert (btf.has_name("task_struct"), btf.has_name("task_struc")) == (True, False)


@given(
    st.lists(
        st.sampled_from([0, 1, 2, 3, 4 << 24 | 1, 5 << 24 | 2, 12 << 24, 31 << 24]), max_size=30
    )
)
def test_malformed_btf_is_a_value_error(types):
    size = 4 * len(types)
    data = struct.pack(f"=HBBIIIII{len(types)}I", 0xEB9F, 1, 0, 24, 0, size, size, 5, *types)
    with suppress(ValueError):
        assert Btf(data + b"\0s\0m\0").offset("s", "m") >= 0
    with suppress(ValueError):
        assert {*Btf(data + b"\0s\0m\0").parameters("s")} <= {"", "s", "m"}
