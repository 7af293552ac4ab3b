"""What is chosen and said on other kernels and hosts. tests/vm boots the real ones."""

import os
from types import SimpleNamespace

import pytest
from perfmapd._bpf.unmaps import spec

from perfmapd.kernel import process_memory, system
from perfmapd.model.mapping import Backing, Mapping, device_of


def btf_of(release):
    def offset(*_):
        if release < (6, 7):
            raise ValueError

    return SimpleNamespace(
        has_name=lambda name: release >= (5, 15),
        tracepoint_arguments=lambda _: 4 if release < (6, 14) else 3,
        offset=offset,
        parameters=lambda _: ["tlb", "vma", "start_addr", "end_addr"],
    )


@pytest.mark.parametrize(
    ("release", "version", "forms", "names_overlays"),
    [
        ("5.10.0-30-amd64", "#1 SMP", "syscalls", None),
        ("5.15.0-119-generic", "#129-Ubuntu SMP", "fentry kprobes syscalls", 0),
        ("6.1.0-59-rt-amd64", "#1 SMP PREEMPT_RT", "kprobes syscalls", 0),
        ("6.8.0-31-generic", "#31-Ubuntu SMP PREEMPT_DYNAMIC", "fentry kprobes syscalls", 1),
        ("6.12.54", "#1 SMP", "fentry kprobes syscalls", 1),
        ("6.12.55", "#1 SMP", "fentry kprobes syscalls", 0),
        ("6.14.0-15-generic", "#15-Ubuntu SMP", "fentry kprobes lock syscalls", 1),
        ("6.18.1", "#1 SMP", "lock syscalls", None),
    ],
)
def test_no_kernel_gets_hooks_that_tax_page_faults(
    monkeypatch, tmp_path, release, version, forms, names_overlays
):
    (tmp_path / "cmdline").write_text("quiet\n")
    monkeypatch.setattr(spec, "_COMMAND_LINE", tmp_path / "cmdline")
    monkeypatch.setattr(os, "uname", lambda: SimpleNamespace(release=release, version=version))
    btf = btf_of(spec._release())
    assert spec.forms(btf) == forms.split()
    defines = spec.describe(forms.split()[0], btf)["defines"]
    assert defines.get("NAMES_OVERLAYS") == names_overlays


@pytest.mark.parametrize(
    ("scope", "is_capable", "is_of_descendants", "cure"),
    [
        (None, False, False, None),
        (1, False, True, None),
        (1, False, False, "sudo"),
        (2, False, True, "sudo"),
        (2, True, False, None),
        (3, True, True, "reboot"),
    ],
)
def test_yama_is_named_only_where_it_refuses(
    monkeypatch, scope, is_capable, is_of_descendants, cure
):
    monkeypatch.setattr(system, "sysctl", {"kernel.yama.ptrace_scope": scope}.get)
    monkeypatch.setattr(system, "has_capability", lambda _: is_capable)
    refusal = process_memory.yama_refusal(is_of_descendants)
    if cure:
        assert cure in refusal[1]
    else:
        assert refusal is None


def mapped(device, path, offset=0):
    return Mapping(0x1000, 0x2000, offset, 5, Backing(device, 7, path), 0, 0)


@pytest.mark.parametrize(
    ("listed", "reported", "is_alike"),
    [
        (mapped(25, b"/mnt/bin/app"), b"/bin/app", True),
        (mapped(25, b"/bin/app"), b"/ (deleted)", True),
        (mapped(25, b"/bin/other"), b"/bin/app", False),
        (mapped(25, b"/bin/app", offset=0x1000), b"/bin/app", False),
        (mapped(device_of(8, 2), b"/bin/app"), b"/bin/app", False),
    ],
)
def test_an_overlays_file_is_known_for_its_layers(listed, reported, is_alike):
    assert listed.is_overlay_of(mapped(device_of(8, 1), reported)) == is_alike
