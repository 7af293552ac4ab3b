"""Event names are parsed and planned for made-up PMUs.

The numbers are those of perf_event_open(2), perf's intel-hybrid.txt and the drivers' formats.
"""

from contextlib import suppress

import pytest
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

from perfmapd.config import Config
from perfmapd.errors import PerfmapdError, UsageError
from perfmapd.kernel import system
from perfmapd.kernel.perf import data_plan, plan, pmu, stack_plan, trial
from perfmapd.kernel.perf.pmu import CACHE, HARDWARE, RAW, SOFTWARE, PmuEvent, parse_event
from pmus import AMD, AMD_FROM_6_14, ARM_ONE_KIND, BIG_LITTLE, INTEL_HYBRID, Kernel

LOW, HIGH, ALL = [0, 1], [2, 3], [0, 1, 2, 3]


@pytest.fixture
def boot(tmp_path, monkeypatch):
    def boot(files, cpus=ALL, counts=True, **options):
        kernel = Kernel(tmp_path, files, **options)
        monkeypatch.setattr(pmu, "SYSFS", tmp_path)
        monkeypatch.setattr(system, "online_cpus", lambda: cpus)
        monkeypatch.setattr(system, "kernel_version", lambda: kernel.version)
        for module in (plan, data_plan, stack_plan, trial):
            monkeypatch.setattr(module, "refusal", kernel.refusal)
        monkeypatch.setattr(plan, "is_counting", lambda _: counts)

    return boot


def planned(*events, **settings):
    return plan.make_plan(Config(event=events or ("cycles",), **settings))


def opened(sources):
    return [(s.attributes.type, s.attributes.config[0], s.cpus) for s in sources]


@pytest.mark.parametrize(
    ("name", "kind", "config"),
    [
        ("cycles", HARDWARE, 0),
        ("cache-misses:u", HARDWARE, 3),
        ("page-faults", SOFTWARE, 2),
        ("LLC-store-misses", CACHE, 0x10102),
        ("r01c2", RAW, 0x1C2),
    ],
)
def test_perfs_event_names_give_perfs_numbers(boot, name, kind, config):
    boot({})
    assert parse_event(name).counters == [PmuEvent(kind, (config, 0, 0))]


@pytest.mark.parametrize(
    ("machine", "name", "expected"),
    [
        (INTEL_HYBRID, "cycles", [(HARDWARE, 0x800000000, HIGH), (HARDWARE, 0x400000000, LOW)]),
        (INTEL_HYBRID, "LLC-loads", [(CACHE, 0x800000002, HIGH), (CACHE, 0x400000002, LOW)]),
        (INTEL_HYBRID, "r3c", [(8, 0x3C, HIGH), (4, 0x3C, LOW)]),
        (INTEL_HYBRID, "cpu_core/cycles/", [(HARDWARE, 0x400000000, LOW)]),
        (INTEL_HYBRID, "cpu_core/r1a/", [(4, 0x1A, LOW)]),
        (INTEL_HYBRID, "cpu_atom/L1-icache-loads/", [(CACHE, 0x800000001, HIGH)]),
        (INTEL_HYBRID, "cpu_atom/instructions/", [(8, 0xC0, HIGH)]),
        (AMD, "cycles", [(HARDWARE, 0, ALL)]),
        (AMD, "cpu/cycles/", [(HARDWARE, 0, ALL)]),
        (AMD, "cpu/event=0x28f,umask=3/", [(4, 0x20000038F, ALL)]),
        (AMD, "r20000038f", [(4, 0x20000038F, ALL)]),
        (AMD, "ibs_op/cnt_ctl=1,l3missonly=1/", [(11, 0x90000, ALL)]),
        (ARM_ONE_KIND, "instructions", [(HARDWARE, 1, ALL)]),
        (ARM_ONE_KIND, "r11", [(8, 0x11, ALL)]),
        (BIG_LITTLE, "cycles", [(HARDWARE, 0x800000000, LOW), (HARDWARE, 0x900000000, HIGH)]),
        (BIG_LITTLE, "l3d_cache", [(8, 0x2B, LOW), (9, 0x2B, HIGH)]),
        (BIG_LITTLE, "armv8_cortex_a76/cpu_cycles/", [(9, 0x11, HIGH)]),
    ],
)
def test_each_kind_of_core_is_given_its_own_form_of_one_event(boot, machine, name, expected):
    boot(machine)
    made = planned(name)
    assert (made.names, opened(made.sources)) == ([name], expected)
    left_out = ", ".join(str(cpu) for cpu in ALL if all(cpu not in row[2] for row in expected))
    assert made.notices == ([f"CPUs {left_out} cannot sample {name}"] if left_out else [])


def test_before_linux_6_6_arm_takes_no_pmu_in_the_config(boot):
    boot(BIG_LITTLE, version=(6, 1))
    assert opened(planned().sources) == [(HARDWARE, 0, LOW), (HARDWARE, 0, HIGH)]


def test_cores_with_no_driver_are_named_and_left_out(boot):
    boot(ARM_ONE_KIND | {"armv8_pmuv3_0/cpus": "0-1"})
    made = planned()
    assert opened(made.sources) == [(HARDWARE, 0, LOW)]
    assert made.notices == ["CPUs 2, 3 cannot sample cycles"]


def test_cores_that_are_offline_are_passed_over(boot):
    boot(INTEL_HYBRID, cpus=LOW)
    made = planned()
    assert (opened(made.sources), made.notices) == ([(HARDWARE, 0x400000000, LOW)], [])


def test_guests_are_left_out_where_the_pmu_can(boot):
    boot(AMD)
    sources = planned("cycles", "ibs_op//").sources
    assert [source.attributes.exclude_guest for source in sources] == [True, False]


def test_a_pmu_that_only_counts_is_refused(boot):
    boot(INTEL_HYBRID)
    with pytest.raises(PerfmapdError, match="some PMUs only count"):
        planned("energy-pkg")


def test_intel_samples_loads_and_stores_as_precisely_as_each_core_allows(boot):
    boot(INTEL_HYBRID)
    data = planned(data=True).data
    assert "Intel PEBS" in data.method
    assert [
        (name, event.type, event.config, event.precise, cpus, leader and leader.config[0])
        for name, event, cpus, leader, *_ in data.sources[2:]
    ] == [
        ("mem-loads", 8, (0x5D0, 30, 0), 2, HIGH, None),
        ("mem-stores", 8, (0x6D0, 0, 0), 2, HIGH, None),
        ("mem-loads", 4, (0x1CD, 30, 0), 3, LOW, 0x8203),
        ("mem-stores", 4, (0x2CD, 0, 0), 3, LOW, None),
    ]


def test_ibs_is_taken_though_it_cannot_leave_the_kernel_out(boot):
    boot(AMD, version=(6, 1))
    name, operations, *_ = planned(data=True, freq=None, period=100_001).sources[-1]
    assert (name, operations.type, operations.period) == ("mem-ops", 11, 100_016)


def test_from_linux_6_14_ibs_leaves_the_kernel_out_and_serves_an_ordinary_user(boot):
    boot(AMD_FROM_6_14, version=(6, 14), is_for_root=False)
    name, operations, *_ = planned(data=True, command=("true",)).sources[-1]
    assert (name, operations.config, operations.exclude_kernel) == ("mem-ops", (0, 0, 1), True)


@pytest.mark.parametrize(("machine", "version"), [(AMD, (5, 15)), (BIG_LITTLE, (6, 12))])
def test_without_pebs_or_ibs_data_comes_from_faults(boot, machine, version):
    boot(machine, version=version)
    assert "page faults alone" in planned(data=True).data.method


@pytest.mark.parametrize(
    ("name", "config"),
    [
        ("cpu_core/mem-loads/", (0x1CD, 3, 0)),
        ("mem-loads-aux:pp", (0x8203, 0, 0)),
        ("cpu_core/mem-loads,ldlat=30/u", (0x1CD, 30, 0)),
        ("cpu_core/event=0xc0,edge/", (1 << 18 | 0xC0, 0, 0)),
        ("cpu_core/needs-more,umask=2/", (0x201, 0, 0)),
    ],
)
def test_aliases_and_terms_come_from_sysfs(boot, name, config):
    boot(INTEL_HYBRID | {"cpu_core/events/needs-more": "event=0x1,umask=?"})
    assert parse_event(name).counters == [PmuEvent(4, config, frozenset(LOW))]


@pytest.mark.parametrize(
    ("name", "phrase"),
    [
        ("cylces", "Did you mean cycles"),
        ("cpu_kore/mem-loads/", "Did you mean cpu_core"),
        ("cpu_core/mem-lods/", "Did you mean mem-loads"),
        ("cpu_core/umask=0x100/", "at most 8 bits"),
        ("cpu_core/needs-more/", "umask"),
        ("cpu_core/cycles,edge/", "no event or term cycles"),
        ("cycles:x", "modifier"),
    ],
)
def test_a_mistake_in_an_event_is_named(boot, name, phrase):
    boot(INTEL_HYBRID | {"cpu_core/events/needs-more": "event=0x1,umask=?"})
    with pytest.raises(UsageError, match=phrase):
        parse_event(name)


PIECES = [*"//,=:9ru\0", "cpu_core", "event", "mem-loads", "0x1", ".."]


@settings(suppress_health_check=[HealthCheck.function_scoped_fixture])
@given(st.lists(st.sampled_from(PIECES), max_size=8).map("".join))
def test_any_event_name_is_understood_or_refused(boot, name):
    boot(INTEL_HYBRID)
    with suppress(UsageError):
        assert parse_event(name).counters


def test_cycles_that_are_never_counted_give_way_to_the_clock(boot):
    boot(AMD, counts=False)
    assert planned().names == ["cpu-clock"]
    assert "cycles are never counted here, so cpu-clock is used" in planned().notices


@pytest.mark.parametrize(("has_cycles", "event"), [(True, "cycles"), (False, "cpu-clock")])
def test_a_run_keeps_to_its_event_when_it_plans_again(boot, has_cycles, event):
    boot(AMD, counts=not has_cycles)
    assert plan.make_plan(Config(), has_cycles=has_cycles).names == [event]


@pytest.mark.parametrize(("asked", "taken"), [(None, 50), (4000, 50), (50, 50), (20, 20)])
def test_a_rate_is_clamped_to_a_limit_that_the_kernel_has_lowered(boot, monkeypatch, asked, taken):
    boot(AMD)
    monkeypatch.setattr(system, "sysctl", {"kernel.perf_event_max_sample_rate": 50}.get)
    made = planned(freq=asked)
    assert {source.attributes.frequency for source in made.sources} == {taken}
    assert any("limit has been lowered" in notice for notice in made.notices) == (asked != taken)
