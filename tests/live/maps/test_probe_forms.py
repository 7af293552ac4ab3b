"""The probe as other machines would compile it passes this kernel's verifier, unattached."""

import pytest

from harness import ROOT, output, require_root

# As in Debian's 6.1 and 6.12 for arm64.
ARM64 = {"pt_regs.regs": 0, "pt_regs.pstate": 264, "pt_regs.orig_x0": 272, "pt_regs.syscallno": 280}
RED_BLACK = {"mm_struct.mm_mt": None, "mm_struct.mm_rb": 8, "vm_area_struct.vm_rb": 32}
LOAD = """
import os, runpy, sys
changes, hook, page_bytes = eval(sys.argv[1])
os.environ["PERFMAPD_PROBE_HOOK"] = hook
loader = runpy.run_path("load.py")
bcc, btf = loader["import_bcc"](), loader["read_btf"]()

def offset(structure, member, own=btf.offset):
    if (key := f"{structure}.{member}") not in changes:
        return own(structure, member)
    if changes[key] is None:
        raise ValueError
    return changes[key]

btf.offset = offset
loader["shorten_kallsyms"](btf)
spec = loader["spec_of"]("unmaps", btf, True)
flags = loader["common_flags"]("aarch64", page_bytes, True)
program = loader["compile_program"](bcc, btf, "unmaps", spec, flags)
for function in spec.tracepoints:
    print(program.load_func(function, bcc.BPF.RAW_TRACEPOINT).name.decode())
program.load_func("sampled", bcc.BPF.PERF_EVENT)
"""


@pytest.mark.parametrize(
    ("changes", "hook", "page_bytes", "function"),
    [
        (ARM64, "lock", 16384, "released"),
        (ARM64 | RED_BLACK, "lock", 65536, "released"),
        (ARM64 | RED_BLACK, "syscalls", 4096, "returned"),
    ],
)
def test_on_arm64_and_before_the_maple_tree(changes, hook, page_bytes, function):
    require_root()
    form = repr((changes, hook, page_bytes))
    assert function in output("/usr/bin/python3", "-IBc", LOAD, form, cwd=ROOT / "native/bpf")
