"""The unit and the container that the path of a cgroup names."""

import pytest
from hypothesis import given
from hypothesis import strategies as st

from perfmapd.query import cgroups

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
