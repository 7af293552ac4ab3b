"""A process is shown to a user only for times at which it was theirs."""

from types import SimpleNamespace

import pytest
from hypothesis import given
from hypothesis import strategies as st

from perfmapd.model import events as e
from perfmapd.model.machine import Hook, Machine
from perfmapd.query.access import Access
from perfmapd.query.context import Context, Viewer
from perfmapd.tracker.tracker import Tracker
from stored import fork, launch

ANN = e.Credentials((7,) * 3, (8,) * 3, False, True)
OTHERS = [
    ANN._replace(uids=(7, 0, 0)),
    ANN._replace(uids=(7, 7, 0)),
    ANN._replace(gids=(8, 5, 5)),
    ANN._replace(gids=(9,) * 3),
    ANN._replace(is_capable=True),
    ANN._replace(is_dumpable=False),
    e.Credentials((6,) * 3, (8,) * 3, False, True),
]


def look(time, pid, credentials, since=None, cgroup="/"):
    return e.Identified(
        time, pid, since or time - 1, 1, 0, "x", e.Identity(credentials, cgroup, {})
    )


def begin(time, pid, credentials, cgroup_id=1):
    return [*launch(time, pid), e.Observed(time + 2, pid, credentials, cgroup_id, True)]


def facts_of(events):
    (tracker := Tracker(Machine(Hook.LOCK))).apply(events)
    return tracker.take_facts()


def access_to(events):
    rows = {known[:2]: known for known in facts_of(events).ownerships}.values()
    segment = SimpleNamespace(ownerships=lambda *user: [o for o in rows if o[3:5] == user])
    recording = SimpleNamespace(following=lambda _: None)
    return Access(Context(recording, None, viewer=Viewer((7, 8))), segment)


steps = st.tuples(
    st.sampled_from(["exec", "lost exec", "stale look", "look", "drop"]),
    st.sampled_from([ANN] * len(OTHERS) + OTHERS),
)


@given(st.lists(steps, max_size=12), st.booleans())
def test_a_user_is_shown_no_moment_at_which_the_process_was_not_theirs(script, has_probe):
    """A process can give up being its user's at any time, but becomes so only by an exec."""
    who, time = ANN, 100
    events, truth = begin(time, 1, who), {}
    for step, other in script:
        time += 100
        ending = e.Observed(time - 5, 1, who, 1, is_ending=True)
        if step == "look":
            events.append(look(time, 1, who))
        elif step == "drop":
            who = who._replace(is_dumpable=False)
        elif step == "lost exec":
            events, who = [*events, e.Overflow(time - 5, time + 5)], other
        else:
            events += [ending, *begin(time, 1, other)] if has_probe else launch(time, 1)
            if step == "stale look":
                events.append(look(time + 5, 1, who, since=time - 10))
            who = other
        truth |= dict.fromkeys((time + 1, time + 50), who == ANN)
    events += [e.Observed(time + 95, 1, who, 1, is_ending=True)] * has_probe
    access = access_to([*events, e.Exit(time + 99, 1, 1, 0)])
    shown = {moment for moment in truth if access.allows(1, moment)}
    assert shown <= {moment for moment, is_theirs in truth.items() if is_theirs}
    if has_probe and not {"lost exec", "drop"} & {step for step, _ in script}:
        assert shown == {moment for moment, is_theirs in truth.items() if is_theirs}


def test_what_follows_the_last_reading_of_credentials_is_not_shown():
    access = access_to([*begin(100, 1, ANN), look(200, 1, ANN)])
    assert (access.allows(1, 150), access.allows(1, 201), access.last_by(1, 300)) == (
        True,
        False,
        199,
    )


@pytest.mark.parametrize("birth", [launch(100, 2), [fork(100, 1, 2)]])
def test_a_reading_of_proc_that_beats_the_probe_to_a_newborn_hides_none_of_its_life(birth):
    events = [*begin(50, 1, ANN), *birth, look(110, 2, ANN), e.Observed(120, 2, ANN, 1, True)]
    access = access_to(events)
    assert ([*access.intervals(2, 0, 200)], access.last_by(2, 200)) == ([(100, 120)], 120)


def test_a_reading_of_proc_while_a_process_is_taken_down_does_not_hide_it():
    ending, spaceless = e.Observed(200, 1, ANN, 1, is_ending=True), ANN._replace(is_dumpable=False)
    access = access_to([*begin(100, 1, ANN), ending, look(210, 1, spaceless), e.Exit(220, 1, 1, 0)])
    assert access.allows(1, 220)


def test_a_cgroup_that_is_named_after_its_processes_have_gone_is_still_theirs():
    events = [*begin(100, 1, ANN, 5), fork(110, 1, 2), e.Observed(111, 2, ANN, 5, True)]
    events += [e.Exit(120, 2, 2, 1), e.Observed(125, 1, ANN, 6), e.Exit(130, 1, 1, 0)]
    facts = facts_of([*events, e.CgroupNamed(200, 5, "/a"), e.CgroupNamed(200, 6, None)])
    cgroups = {known[:2]: known.identity.cgroup for known in facts.identities}
    assert (cgroups[1, 102], cgroups[2, 111], cgroups[1, 125]) == ("/a", "/a", None)
