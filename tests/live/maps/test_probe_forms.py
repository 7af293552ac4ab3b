"""The probe's forms: those of other machines pass this verifier, and a refused one gives way."""

import shutil
import sys

import pytest

from harness import ROOT, output, patched, require_root, rows_of

# As in Debian's 6.1 and 6.12 for arm64.
ARM64 = {"pt_regs.regs": 0, "pt_regs.pstate": 264, "pt_regs.orig_x0": 272, "pt_regs.syscallno": 280}
# The first is loaded directly, so it must lie within this kernel's structure.
ARM64 |= {"pt_regs.pc": 128, "thread_struct.uw": 112, "thread_struct.fault_code": 720}
RED_BLACK = {"mm_struct.mm_mt": None, "mm_struct.mm_rb": 8, "vm_area_struct.vm_rb": 32}
LOAD = """
import runpy, sys
changes, form, page_bytes = eval(sys.argv[1])
loader, specs = runpy.run_path("load.py"), runpy.run_path("unmaps/spec.py")
bcc, btf = loader["import_bcc"](), loader["read_btf"]()

def offset(structure, member, own=btf.offset):
    if (key := f"{structure}.{member}") not in changes:
        return own(structure, member)
    if changes[key] is None:
        raise ValueError
    return changes[key]

btf.offset, btf.parameters = offset, lambda _: ["tlb", "vma", "start_addr"]
loader["shorten_kallsyms"](btf)
spec = loader["Spec"](**specs["describe"](form, btf))
flags = loader["common_flags"]("aarch64", page_bytes, "pids")
program = loader["compile_program"](bcc, btf, "unmaps", spec, flags)
for function, kind, _ in [*spec.hooks, ("sampled", "perf_event", "")]:
    loader["HOOKS"]["load_function"](kind, function, program.dump_func(function))
    print(function)
"""


@pytest.mark.parametrize(
    ("changes", "form", "page_bytes", "function"),
    [
        (ARM64, "lock", 16384, "released"),
        (ARM64 | RED_BLACK, "kprobes", 65536, "unmapping"),
        (ARM64 | RED_BLACK, "syscalls", 4096, "returned"),
    ],
)
def test_the_probes_for_arm64_pass_the_verifier(changes, form, page_bytes, function):
    require_root()
    given = repr((changes, form, page_bytes))
    assert function in output("/usr/bin/python3", "-IBc", LOAD, given, cwd=ROOT / "native/bpf")


@pytest.fixture
def spoilt(tmp_path, monkeypatch):
    """Gives a line for `patched`, after which the verifier refuses the hook on the lock."""
    require_root()
    monkeypatch.setenv("PERFMAPD_PROBE_HOOK", "lock,syscalls")
    hooks = shutil.copytree(ROOT / "native/bpf", tmp_path / "bpf") / "unmaps/call_hooks.h"
    hooks.write_text(hooks.read_text().replace("LOCK_ARGUMENTS - 1", "99"))
    return (
        f"import pathlib; replace('kernel.probe.files', lambda _: pathlib.Path('{tmp_path}/bpf'))"
    )


def test_a_form_that_is_refused_gives_way_to_the_next(record, spoilt):
    status = record("--", "true", prefix=patched(spoilt)).wait().status()
    assert (status["unmap_source"], status["unmap_hook"]) == ("bcc", "syscalls")
    assert "its lock hooks were refused" in status["unmap_reason"]


def test_doctor_shows_the_verifiers_log(spoilt):
    code = patched(spoilt)[-1].replace("cli.record", "cli.ask")
    rows = {
        row["check"]: row for row in rows_of(output(sys.executable, "-c", code, "doctor", "--json"))
    }
    assert (rows["unmap_probe"]["ok"], rows["hook_lock"]["ok"]) == (True, False)
    assert "invalid bpf_context access" in rows["hook_lock"]["log"]


@pytest.fixture
def starts(record, tmp_path, monkeypatch):
    """Runs the recorder with its own cache and a bcc that can be taken away. Gives its hook."""
    require_root()
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    loader = shutil.copytree(ROOT / "native/bpf", tmp_path / "bpf") / "load.py"
    absent = f'if os.path.exists("{tmp_path}/no-bcc"): sys.modules["bcc"] = None\n    sys.path.sort'
    loader.write_text(loader.read_text().replace("sys.path.sort", absent))
    prefix = patched(
        f"import pathlib; replace('kernel.probe.files', lambda _: pathlib.Path('{loader.parent}'))"
    )

    def start():
        run = record("--", "sleep", 0.05, prefix=prefix).wait()
        status, (process,) = run.status(), run.ask("ps")
        assert run.ask("maps", process["pid"])[0]["exact"] == bool(status["unmap_hook"])
        return status["unmap_hook"]

    assert start()
    (tmp_path / "no-bcc").touch()
    return start


def test_a_later_start_needs_no_compiler(starts):
    assert starts()


@pytest.mark.parametrize(
    "harm",
    [
        "chown 65534 perfmapd/bpf-*",
        "chmod g+w perfmapd/bpf-*",
        "sed -i 2s/0/1/ perfmapd/bpf-*",
        "echo >>bpf/unmaps/calls.h",
    ],
)
def test_a_cached_probe_that_may_be_anothers_or_stale_is_not_used(starts, tmp_path, harm):
    output("sh", "-c", harm, cwd=tmp_path)
    assert starts() is None
