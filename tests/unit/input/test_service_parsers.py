import json

import pytest
from hypothesis import given
from hypothesis import strategies as st

from perfmapd.model.events import ClockSync
from perfmapd.query import cgroups
from perfmapd.query.moments import Moment, stretches
from perfmapd.service import varlink
from perfmapd.store import layout
from perfmapd.store.summary import Ending, Summary, read_summary, write_summary
from perfmapd.store.totals import Totals
from stored import SETUP

ID = "0123abcd" * 8


@pytest.mark.parametrize(
    ("cgroup", "unit", "container"),
    [
        ("/", None, None),
        ("/system.slice/nginx.service", "nginx.service", None),
        ("/system.slice/systemd-udevd.service/udev", "systemd-udevd.service", None),
        ("/system.slice/_cpu.service", "cpu.service", None),
        ("/user.slice/user-7.slice/user@7.service/app.slice/a\\x2db.scope", "a\\x2db.scope", None),
        (f"/docker/{ID}", None, ID),
        (f"/system.slice/docker-{ID}.scope/system.slice/a.service", "a.service", ID),
        (f"/kubepods/burstable/pod7c-1d/{ID}", None, ID),
        (f"/kubepods.slice/cri-containerd-{ID}.scope", f"cri-containerd-{ID}.scope", ID),
        (
            f"/system.slice/containerd.service/pod7.slice:cri-containerd:{ID}",
            "containerd.service",
            ID,
        ),
        (f"/machine.slice/libpod-conmon-{ID}.scope", f"libpod-conmon-{ID}.scope", None),
        ("/lxc.payload.web/init.scope", "init.scope", "web"),
        ("/lxc.monitor.web", None, None),
        (f"/{ID}0", None, None),
    ],
)
def test_a_cgroup_gives_its_unit_and_container(cgroup, unit, container):
    assert (cgroups.unit_of(cgroup), cgroups.container_of(cgroup)) == (unit, container)


@given(
    st.lists(st.sampled_from(["/", "a", ".service", ".scope", ".slice", "-", "@", ID])).map("".join)
)
def test_a_process_is_found_by_the_unit_and_container_that_it_is_shown_in(cgroup):
    unit, container = cgroups.unit_of(cgroup), cgroups.container_of(cgroup)
    assert unit is None or cgroups.is_in_unit(cgroup, unit)
    assert cgroups.is_in_container(cgroup, container or ID) == bool(container)


def depth(value):
    inner = value.values() if isinstance(value, dict) else value
    return 1 + max(map(depth, inner), default=0) if isinstance(value, list | dict) else 0


texts = st.text('[]{}"\\é', max_size=6)
documents = st.recursive(
    texts, lambda inner: st.lists(inner, max_size=3) | st.dictionaries(texts, inner, max_size=3)
)


@given(documents, st.integers(0, 9))
def test_a_call_is_refused_exactly_when_it_nests_too_deep(document, more):
    for _ in range(more):
        document = [document]
    call = {"method": "a.B", "parameters": document}
    if depth(call) > varlink.DEEPEST_CALL:
        with pytest.raises(varlink.RefusedError):
            varlink.parse(json.dumps(call).encode())
    else:
        assert varlink.parse(json.dumps(call).encode()) == call


SUMMARY = Summary(
    SETUP._replace(data_events=[], zones=[]), 1, [ClockSync(0, 5, 0)], 0, 99, 7, Totals()
)


@given(st.integers(0, 900), st.binary(min_size=1, max_size=4))
def test_a_damaged_summary_is_none_or_right(tmp_path_factory, at, junk):
    folder, summary = tmp_path_factory.mktemp("segment"), SUMMARY._replace(ending=Ending.PAUSED)
    write_summary(folder, SUMMARY)
    size = (path := folder / layout.SUMMARY).stat().st_size
    write_summary(folder, summary)
    assert (read_summary(folder), path.stat().st_size) == (summary, size)
    path.write_bytes(path.read_bytes()[:at] + junk + path.read_bytes()[at + len(junk) :])
    assert read_summary(folder) in (None, summary)


times = st.integers(0, 99)


@given(st.dictionaries(times, st.integers(-60, 60), min_size=1, max_size=4), times, times)
def test_a_window_is_the_times_at_which_the_wall_clock_was_within_it(steps, since, length):
    summary = SUMMARY._replace(clock_syncs=[ClockSync(ns, steps[ns], 0) for ns in sorted(steps)])
    found = stretches(summary, Moment(since), Moment(since + length))
    chosen = [ns for low, high in found for ns in range(low, min(high + 1, 100))]
    assert chosen == [ns for ns in range(100) if since <= summary.wall_ns(ns) <= since + length]
