"""Tries what a recorder would try, and says what would cure each lack."""

import os
import resource
from collections.abc import Iterator
from typing import NamedTuple

from perfmapd.config import Config
from perfmapd.errors import PerfmapdError
from perfmapd.kernel import cgroup, system
from perfmapd.kernel.perf.plan import Plan, make_plan
from perfmapd.kernel.perf.sampler import Sampler
from perfmapd.kernel.probe import ProbeError, ProbeLoader
from perfmapd.kernel.process_memory import yama_refusal
from perfmapd.model.machine import Hook
from perfmapd.native.drain import Drain
from perfmapd.symbols import kallsyms

_ENOUGH_THREADS = 1000
_AS_ROOT = "run with sudo"
_HOOK_FIXES = {
    "fentry": "use a kernel with CONFIG_FUNCTION_TRACER, and `sudo sysctl kernel.ftrace_enabled=1`",
    "kprobes": "use a kernel with CONFIG_KPROBE_EVENTS",
}


class Diagnosis(NamedTuple):
    """The result of one check, with the fix if it failed."""

    check: str
    ok: bool
    detail: str
    fix: str | None = None
    log: str | None = None  # the end of the BPF verifier's


def _finding(check: str, ok: bool, if_so: str, if_not: str, fix: str) -> Diagnosis:
    return Diagnosis(check, True, if_so) if ok else Diagnosis(check, False, if_not, fix)


def _failure(check: str, error: PerfmapdError) -> Diagnosis:
    cause, _, cure = str(error).removesuffix(system.SEE_DOCTOR).partition("\n")
    return Diagnosis(check, False, cause.rstrip("."), cure.strip())


def examine() -> Iterator[Diagnosis]:
    loader = ProbeLoader("pids", readers=["runtimes:all"], with_waits=True)
    try:
        system.check_namespaces()
        plan = make_plan(Config())
    except PerfmapdError as error:
        yield _failure("perf_events", error)
    else:
        yield from _sampling(plan)
        yield from _data()
        yield from _limits(plan)
    yield from _probe(loader)
    yield _waits(loader)
    yield _python(loader)
    yield _finding(
        "kernel_symbols",
        kallsyms.core_table(system.read_kallsyms()) is not None,
        "/proc/kallsyms shows addresses",
        "/proc/kallsyms hides addresses, so kernel code has no names",
        "sudo sysctl kernel.kptr_restrict=0 kernel.perf_event_paranoid=1",
    )
    yield _finding(
        "other_users",
        system.has_capability(system.CAP_SYS_PTRACE),
        "any process's maps can be read",
        f"only the processes of uid {os.geteuid()} can be read",
        _AS_ROOT,
    )
    if refusal := yama_refusal(is_of_descendants=False):
        yield Diagnosis("yama", False, *refusal)
    else:
        yield Diagnosis("yama", True, "it does not keep generated code from being read")
    if cause := cgroup.why_unusable():
        yield Diagnosis("cgroup_v2", False, f"{cause}, so --cgroup cannot be used", cgroup.V2_CURE)
    else:
        yield Diagnosis("cgroup_v2", True, "mounted")


def _probe(loader: ProbeLoader) -> Iterator[Diagnosis]:
    try:
        (probe := loader.result()).close()
    except ProbeError as error:
        detail = f"unmaps are inferred: {error.cause}"
        yield Diagnosis("unmap_probe", False, detail, error.cure or _AS_ROOT)
        refusals, is_exact = error.refusals, False
    else:
        refusals, is_exact = probe.refusals, probe.hook is Hook.LOCK
        seen = "exact" if is_exact else "seen"
        yield Diagnosis("unmap_probe", True, f"unmaps are {seen}: {probe.description}")
    for form, cause, log in refusals:
        detail = f"not used{', nor needed' if is_exact else ''}: {cause}"
        fix = None if is_exact else _HOOK_FIXES.get(form, "use a stock kernel, and its bcc")
        yield Diagnosis(f"hook_{form}", is_exact, detail, fix, log or None)


def _next_program(loader: ProbeLoader, check: str, success: str, failure: str) -> Diagnosis:
    try:
        loader.next_program().close()
    except ProbeError as error:
        log = error.refusals[-1].log if error.refusals else None
        detail = f"{failure}: {error.cause}"
        return Diagnosis(check, False, detail, error.cure or _AS_ROOT, log or None)
    return Diagnosis(check, True, success)


def _waits(loader: ProbeLoader) -> Diagnosis:
    failure = "--off-cpu works only for --pid or a command, and with no wakers"
    return _next_program(loader, "off_cpu", "--off-cpu can follow waits by BPF", failure)


def _python(loader: ProbeLoader) -> Diagnosis:
    success = "those of CPython 3.9 to 3.14 are read"
    return _next_program(loader, "python_frames", success, "Python's frames are not read")


def _sampling(plan: Plan) -> Iterator[Diagnosis]:
    highest = system.sysctl("kernel.perf_event_max_sample_rate")
    yield Diagnosis(
        "perf_events", True, f"your own processes can be sampled, at up to {highest} Hz"
    )
    yield _finding(
        "hardware_pmu",
        plan.names == ["cycles"],
        "cycles can be sampled",
        "there is none that counts, so cpu-clock is used",
        "in a virtual machine, have the host pass its PMU through (QEMU: -cpu host)",
    )
    yield _finding(
        "kernel_samples",
        plan.samples_kernel,
        "time in the kernel is sampled",
        "time in the kernel is left out",
        "sudo sysctl kernel.perf_event_paranoid=1",
    )
    yield _finding(
        "whole_machine",
        plan.may_sample_cpus(),
        "the machine or a cgroup can be recorded",
        "neither the machine nor a cgroup can be recorded",
        "sudo sysctl kernel.perf_event_paranoid=0",
    )


def _data() -> Iterator[Diagnosis]:
    try:
        data = make_plan(Config(data=True, pid=(os.getpid(),))).data
    except PerfmapdError as error:
        yield _failure("data_addresses", error)
        return
    if data:
        yield Diagnosis("data_addresses", True, f"--data samples {data.method}")
        yield _finding(
            "physical_pages",
            data.has_physical,
            "--data records them",
            "--data does without them",
            _AS_ROOT,
        )


def _limits(plan: Plan) -> Iterator[Diagnosis]:
    system.raise_limit(resource.RLIMIT_MEMLOCK)
    descriptors = system.raise_limit(resource.RLIMIT_NOFILE)
    try:
        sampler = Sampler(plan, Drain(), None)
    except PerfmapdError as error:
        yield _failure("locked_memory", error)
        return
    rings = f"rings of {sum(sampler.rings.sizes.values()) >> 10} KiB for each CPU"
    yield _finding(
        "locked_memory",
        not sampler.rings.were_shrunk,
        f"enough for {rings}",
        f"enough only for {rings}, which overflow sooner",
        "sudo sysctl kernel.perf_event_mlock_kb=4096",
    )
    threads = descriptors // sampler.descriptors_per_thread
    yield _finding(
        "descriptors",
        threads >= _ENOUGH_THREADS,
        f"enough for --pid with about {threads} threads",
        f"enough for --pid with only about {threads} threads",
        f"sudo prlimit --pid $$ --nofile={2 * _ENOUGH_THREADS * sampler.descriptors_per_thread}",
    )
