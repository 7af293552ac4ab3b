from contextlib import suppress

import pytest
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

from perfmapd.config import Config
from perfmapd.errors import UsageError
from perfmapd.kernel import data_plan, plan, pmu, system, trial
from perfmapd.kernel.pmu import CACHE, HARDWARE, RAW, SOFTWARE, Counter, parse_event

BIG, LITTLE = frozenset({0, 1}), frozenset({2, 3})
HYBRID = {
    "cpu_core/type": "4",
    "cpu_core/cpus": "0-1",
    "cpu_core/format/event": "config:0-7,32-35",
    "cpu_core/format/umask": "config:8-15",
    "cpu_core/format/edge": "config:18",
    "cpu_core/format/ldlat": "config1:0-15",
    "cpu_core/events/mem-loads": "event=0xcd,umask=0x1,ldlat=3",
    "cpu_core/events/needs-more": "event=0x1,umask=?",
    "cpu_atom/type": "10",
    "cpu_atom/cpus": "2-3",
}


@pytest.fixture
def hybrid(tmp_path):
    for name, text in HYBRID.items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(text + "\n")
    return tmp_path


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
def test_perfs_names(tmp_path, name, kind, config):
    assert parse_event(name, tmp_path).counters == [Counter(kind, (config, 0, 0))]


def test_a_hybrid_cpu_counts_on_each_pmu(hybrid):
    assert parse_event("instructions", hybrid).counters == [
        Counter(HARDWARE, (10 << 32 | 1, 0, 0), LITTLE),
        Counter(HARDWARE, (4 << 32 | 1, 0, 0), BIG),
    ]
    assert [counter.type for counter in parse_event("r3c", hybrid).counters] == [10, 4]


def refuse(monkeypatch, refusal):
    for module in (plan, data_plan, trial):
        monkeypatch.setattr(module, "refusal", refusal)


def test_loads_are_sampled_as_precisely_as_allowed_on_the_cores_that_can(hybrid, monkeypatch):
    monkeypatch.setattr(pmu, "SYSFS", hybrid)
    monkeypatch.setattr(system, "online_cpus", lambda: [0, 1, 2, 3])
    refuse(monkeypatch, lambda attributes, *_: int(attributes.precise > 2))
    made = plan.make_plan(Config(data=True))
    name, loads, cpus, leader, _ = made.sources[-1]
    assert (name, cpus, leader, loads.precise) == ("mem-loads", [0, 1], None, 2)
    assert (loads.type, loads.config, loads.frequency) == (4, (0x1CD, 30, 0), 99)
    assert "Intel PEBS" in made.data.method


def test_ibs_is_taken_though_it_cannot_leave_the_kernel_out(tmp_path, monkeypatch):
    (tmp_path / "ibs_op").mkdir()
    (tmp_path / "ibs_op/type").write_text("11")
    monkeypatch.setattr(pmu, "SYSFS", tmp_path)
    monkeypatch.setattr(system, "kernel_version", lambda: (6, 1))
    refuse(monkeypatch, lambda a, *_: int(a.type == 11 and (a.exclude_kernel or a.exclude_guest)))
    config = Config(data=True, freq=None, period=100_001)
    name, operations, *_ = plan.make_plan(config).sources[-1]
    assert (name, operations.type, operations.period) == ("mem-ops", 11, 100_016)
    monkeypatch.setattr(system, "kernel_version", lambda: (5, 15))
    assert "page faults alone" in plan.make_plan(config).data.method


def test_a_hybrid_cpu_is_sampled_as_one_event_on_the_right_cores(hybrid, monkeypatch):
    monkeypatch.setattr(pmu, "parse_event", lambda name: parse_event(name, hybrid))
    monkeypatch.setattr(system, "online_cpus", lambda: [0, 1, 2])
    refuse(monkeypatch, lambda *_: 0)
    made = plan.make_plan(Config())
    assert made.names == ["cycles"]
    assert [(s.event, s.attributes.config[0] >> 32, s.cpus) for s in made.sources] == [
        ("cycles", 10, [2]),
        ("cycles", 4, [0, 1]),
    ]


def test_cores_that_cannot_sample_the_event_are_named(hybrid, monkeypatch):
    monkeypatch.setattr(pmu, "parse_event", lambda name: parse_event(name, hybrid))
    monkeypatch.setattr(system, "online_cpus", lambda: [0, 1, 2, 3])
    refuse(monkeypatch, lambda attributes, pid, cpu, *_: int(cpu in LITTLE))
    assert plan.make_plan(Config()).notices == ["CPUs 2, 3 cannot sample cycles"]


@pytest.mark.parametrize(
    ("name", "config"),
    [
        ("cpu_core/mem-loads/", (0x1CD, 3, 0)),
        ("mem-loads:pp", (0x1CD, 3, 0)),
        ("cpu_core/mem-loads,ldlat=30/u", (0x1CD, 30, 0)),
        ("cpu_core/event=0x2c0,edge/", (2 << 32 | 1 << 18 | 0xC0, 0, 0)),
        ("cpu_core/needs-more,umask=2/", (0x201, 0, 0)),
    ],
)
def test_aliases_and_terms_come_from_sysfs(hybrid, name, config):
    assert parse_event(name, hybrid).counters == [Counter(4, config, BIG)]


@pytest.mark.parametrize(
    ("name", "phrase"),
    [
        ("cylces", "Did you mean cycles"),
        ("cpu_kore/mem-loads/", "Did you mean cpu_core"),
        ("cpu_core/mem-lods/", "Did you mean mem-loads"),
        ("cpu_core/umask=0x100/", "at most 8 bits"),
        ("cpu_core/needs-more/", "umask"),
        ("cycles:x", "modifier"),
    ],
)
def test_a_mistake_is_named(hybrid, name, phrase):
    with pytest.raises(UsageError, match=phrase):
        parse_event(name, hybrid)


pieces = [
    "cpu_core",
    "/",
    "/",
    ",",
    "=",
    ":",
    "event",
    "mem-loads",
    "0x1",
    "9",
    "r",
    "u",
    "..",
    "\0",
]


@settings(suppress_health_check=[HealthCheck.function_scoped_fixture])
@given(st.lists(st.sampled_from(pieces), max_size=8).map("".join))
def test_any_name_is_understood_or_refused(hybrid, name):
    with suppress(UsageError):
        assert parse_event(name, hybrid).counters
