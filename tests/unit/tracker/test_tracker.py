"""What the tracker makes of each kind of event, as a query reads it back."""

import pytest

from perfmapd.model import events as e
from perfmapd.model.changes import Kind
from perfmapd.model.machine import Hook, Machine
from perfmapd.model.mapping import ANONYMOUS, HEAP, STACK, VDSO
from perfmapd.tracker.tracker import Tracker
from stored import LIB, OTHER, PAGE, Stored, fork, launch, mmap, munmap, pages


@pytest.fixture
def stored(tmp_path):
    return Stored(tmp_path)


def test_a_child_starts_with_its_parents_map_and_then_goes_its_own_way(stored):
    stored.feed(*launch(10, 1), mmap(20, 1, 1, 9), fork(30, 1, 2))
    stored.feed(munmap(40, 1, 1, 3), munmap(50, 2, 7, 9), fork(60, 2, 3))
    assert stored.spans(1, 70) == [(3, 9)]
    assert stored.spans(2, 45) == [(1, 9)]
    assert stored.spans(2, 70) == stored.spans(3, 70) == [(1, 7)]


def test_fork_stores_no_copy_of_the_map():
    tracker = Tracker(Machine(Hook.LOCK))
    tracker.apply([*launch(10, 1), *(mmap(20 + n, 1, 2 * n, 2 * n + 1) for n in range(100))])
    tracker.take_facts()
    tracker.apply([fork(200, 1, 2), e.Exit(300, 2, 2, 1)])
    assert [(n.begun, n.ended, n.sheets) for n in tracker.take_facts().news] == [([], [], [])]


def test_exec_ends_the_map_but_not_the_process(stored):
    stored.feed(*launch(10, 1), mmap(20, 1, 1, 9), *launch(30, 1))
    assert (stored.spans(1, 25), stored.spans(1, 35)) == ([(1, 9)], [])
    assert len(stored.segment.processes()) == 1


def test_a_reused_pid_is_another_process(stored):
    stored.feed(
        *launch(10, 1), fork(20, 1, 2), mmap(25, 2, 1, 2), e.Exit(30, 2, 2, 1), fork(40, 1, 2)
    )
    assert [(p.started_ns, p.ended_ns) for p in stored.segment.processes(2)] == [
        (20, 30),
        (40, None),
    ]
    assert (stored.spans(2, 26), stored.spans(2, 41)) == ([(1, 2)], [])


def test_a_process_outlives_its_leader(stored):
    stored.feed(*launch(10, 1), e.Fork(20, 1, 7, 1, 1), e.Exit(30, 1, 1, 0), e.Exit(40, 1, 7, 0))
    assert [p.ended_ns for p in stored.segment.processes()] == [40]


def test_the_exit_in_a_setuid_exec_ends_nothing_where_events_go_on(stored):
    stored.feed(*launch(10, 1), e.Exec(20, 1, "su"), e.Exit(21, 1, 1, 0), mmap(22, 1, 1, 9))
    assert [p.ended_ns for p in stored.segment.processes()] == [None]
    assert stored.spans(1, 30) == [(1, 9)]


def test_a_process_whose_setuid_exec_takes_its_events_off_is_looked_up_in_proc():
    tracker = Tracker(Machine(Hook.LOCK, has_task_events=True))
    tracker.apply([*launch(10, 1), e.Exec(20, 1, "su"), e.Exit(21, 1, 1, 0)])
    assert (tracker.take_procfs_requests().exited, tracker.live_pids()) == ({1: 21}, set())


def test_a_child_with_a_stale_break_has_less_that_is_called_the_heap(stored):
    stored.feed(e.Exec(10, 1, "p"), e.ExecDone(11, 1, PAGE, 0))
    for time, first in ((20, 1), (30, 5)):
        grows = e.MapFixedBegin(time, 1, 1, first * PAGE, (first + 2) * PAGE, is_brk=True)
        stored.feed(grows, mmap(time + 1, 1, first, first + 2, ANONYMOUS))
    stored.feed(fork(40, 1, 2), e.Forked(41, 1, 2, False, heap_end=3 * PAGE))
    paths = [[m.backing.path for m in stored.timeline(pid, 50).mappings_at(50)] for pid in (1, 2)]
    assert paths == [[b"[heap]", b"[heap]"], [b"[heap]", b""]]


def heap_parts(stored, time):
    found = stored.timeline(1, time).mappings_at(time)
    return [(m.start // PAGE, m.end // PAGE) for m in found if m.backing == HEAP]


def test_a_part_of_the_heap_is_the_heap_though_an_older_kernel_calls_it_anonymous(stored):
    stored.feed(e.Exec(10, 1, "p"), e.ExecDone(11, 1, PAGE, 0))
    stored.feed(
        e.MapFixedBegin(20, 1, 1, PAGE, 9 * PAGE, is_brk=True), mmap(21, 1, 1, 9, ANONYMOUS)
    )
    stored.feed(mmap(30, 1, 3, 5, ANONYMOUS, perms=0), mmap(31, 1, 9, 10, ANONYMOUS, perms=0))
    assert heap_parts(stored, 40) == [(1, 3), (3, 5), (5, 9)]


@pytest.mark.parametrize("shrinks", [False, True])
def test_a_part_of_the_heap_that_is_reported_while_proc_is_read_is_the_heap(stored, shrinks):
    shrink = e.Unmapped(21, 1, 1, 5 * PAGE, 9 * PAGE, Kind.BRK_SHRANK, 0)
    stored.feed(mmap(5, 1, 20, 21), e.SnapshotBegin(20, 1), *[shrink] * shrinks)
    stored.feed(mmap(22, 1, 7, 9, ANONYMOUS, perms=0))
    stored.feed(e.Snapshot(30, 1, [pages(1, 9, 30, HEAP)], {1: "p"}, heap=PAGE))
    assert heap_parts(stored, 40) == ([(1, 5)] if shrinks else [(1, 7), (7, 9)])


def test_an_exec_that_only_the_probe_saw_ends_the_old_map(stored):
    stored.feed(*launch(10, 1), mmap(20, 1, 1, 9), e.ExecDone(30, 1, 0, 0, PAGE))
    assert (stored.spans(1, 40), stored.is_exact(1, 40)) == ([], False)


def test_a_merge_or_an_mprotect_never_makes_old_memory_new(stored):
    stored.feed(*launch(10, 1), mmap(20, 1, 1, 3, ANONYMOUS), mmap(30, 1, 1, 6, ANONYMOUS))
    stored.feed(mmap(40, 1, 2, 5, ANONYMOUS, perms=3))
    born = [stored.origin(1, page, 50).born_ns for page in range(1, 6)]
    assert born == [20, 20, 30, 30, 30]


def test_map_fixed_makes_new_memory_though_it_looks_like_mprotect(stored):
    fixed = e.MapFixedBegin(29, 1, 1, 2 * PAGE, 3 * PAGE)
    stored.feed(*launch(10, 1), mmap(20, 1, 1, 4, ANONYMOUS), fixed, mmap(30, 1, 1, 4, ANONYMOUS))
    assert [stored.origin(1, page, 40).born_ns for page in (1, 2, 3)] == [20, 30, 20]


def test_with_no_probe_the_same_report_again_is_new_memory(tmp_path):
    stored = Stored(tmp_path, hook=None)
    stored.feed(e.Exec(10, 1, "p"), mmap(11, 1, 90, 91, VDSO), mmap(20, 1, 1, 4, ANONYMOUS))
    stored.feed(mmap(30, 1, 1, 4, ANONYMOUS, perms=3), mmap(40, 1, 1, 4, ANONYMOUS, perms=3))
    assert [stored.origin(1, 2, time).born_ns for time in (35, 45)] == [20, 40]


def test_a_total_vm_mismatch_is_inexact_back_to_the_last_total_that_agreed(stored):
    stored.feed(*launch(10, 1), mmap(20, 1, 1, 9), munmap(30, 1, 1, 2, total=7))
    stored.feed(munmap(50, 1, 2, 3, total=4))
    stored.feed(e.SnapshotBegin(60, 1), e.Snapshot(70, 1, [pages(3, 7, 70)], {1: "p"}))
    stored.feed(munmap(80, 1, 3, 4, total=3))
    assert [stored.is_exact(1, time) for time in (30, 40, 65, 75, 85)] == [1, 0, 0, 1, 1]
    assert stored.tracker.total_vm_mismatches == 1


def test_a_total_vm_that_has_drifted_opens_only_one_inexact_interval(stored):
    stored.feed(*launch(10, 1), mmap(20, 1, 1, 9), munmap(30, 1, 8, 9, total=20))
    stored.feed(e.SnapshotBegin(60, 1), e.Snapshot(70, 1, [pages(1, 8, 70)], {1: "p"}))
    stored.feed(munmap(80, 1, 7, 8, total=19))
    assert (stored.is_exact(1, 90), stored.tracker.total_vm_mismatches) == (True, 1)


@pytest.mark.parametrize(("overtaken", "is_exact"), [((1, 2), False), ((20, 21), True)])
def test_a_call_stamped_at_its_exit_is_inexact_if_overtaken(tmp_path, overtaken, is_exact):
    stored = Stored(tmp_path, Hook.SYSCALLS)
    stored.feed(
        *launch(10, 1), mmap(20, 1, 1, 9), e.SyscallBegin(30, 1, 7), mmap(40, 1, *overtaken)
    )
    stored.feed(munmap(50, 1, 1, 9, tid=7))
    assert stored.is_exact(1, 60) == is_exact


def test_a_child_that_the_probe_has_no_room_for_is_never_exact(stored):
    stored.feed(*launch(10, 1), fork(20, 1, 2), e.Forked(21, 1, 2, False, is_unprobed=True))
    stored.feed(e.Exec(30, 2, "p"), mmap(31, 2, 90, 91, VDSO))
    stored.feed(e.SnapshotBegin(60, 2), e.Snapshot(70, 2, [], {2: "p"}))
    assert not any(stored.is_exact(2, time) for time in (25, 40, 80))
    assert not stored.tracker.inexact_pids()


def test_a_vfork_child_whose_exec_was_lost_is_parted_from_its_parent(stored):
    stored.feed(*launch(10, 1), mmap(15, 1, 1, 9), fork(20, 1, 2), e.Forked(21, 1, 2, True))
    for time in (60, 80):
        own = [pages(20, 22, time + 1)]
        stored.feed(e.SnapshotBegin(time, 2), e.Snapshot(time + 1, 2, own, {2: "p"}, shares_with=0))
    assert (stored.spans(1, 90), stored.spans(2, 90)) == ([(1, 9)], [(20, 22)])


@pytest.mark.parametrize("shares_with", [0, 1])
def test_a_loss_in_a_shared_space_lasts_until_all_its_users_have_a_snapshot(stored, shares_with):
    def take_snapshot(time, pid, *span, **more):
        mappings = [pages(*span, time + 1)]
        stored.feed(
            e.SnapshotBegin(time, pid), e.Snapshot(time + 1, pid, mappings, {pid: "p"}, **more)
        )

    own = (1, 9) if shares_with else (20, 22)
    stored.feed(*launch(10, 1), mmap(15, 1, 1, 9), fork(20, 1, 2), e.Forked(21, 1, 2, True))
    stored.feed(e.Overflow(30, 40))
    take_snapshot(50, 1, 1, 9)
    assert (stored.tracker.inexact_pids(), stored.is_exact(2, 55)) == ({1, 2}, False)
    for time in (60, 80):
        take_snapshot(time, 2, *own, shares_with=shares_with)
    take_snapshot(90, 1, 1, 9)
    assert (stored.spans(2, 95), stored.tracker.inexact_pids()) == ([own], set())


@pytest.mark.parametrize("hook", [Hook.LOCK, None])
@pytest.mark.parametrize("top", [2**47 - 4096, 2**56 - 4096, 2**39, 2**48, 2**52])
def test_only_memory_above_all_else_is_taken_for_an_execs_arguments(tmp_path, hook, top):
    stored, last, arena = Stored(tmp_path, hook), top // PAGE, 2**36 // PAGE
    stored.feed(*launch(10, 1), mmap(20, 1, last - 90, last - 80, STACK, 3))
    stored.feed(mmap(30, 1, last - 2, last, ANONYMOUS, 3), mmap(40, 1, 1, arena, ANONYMOUS, 3))
    assert stored.spans(1, 50) == [(1, arena), (last - 90, last - 80)]


def test_a_loss_that_is_learnt_late_reaches_those_that_have_ended(stored):
    stored.feed(*launch(10, 1), e.Exit(50, 1, 1, 0), e.LostInterval(100, 30))
    assert [stored.is_exact(1, time) for time in (20, 40)] == [True, False]


def test_changes_made_while_proc_is_read_win_over_what_it_showed(stored):
    stale = [pages(1, 5, 40), pages(10, 12, 40)]
    stored.feed(
        e.SnapshotBegin(10, 1),
        munmap(20, 1, 2, 3),
        mmap(30, 1, 20, 22),
        e.Snapshot(40, 1, stale, {1: "old"}),
    )
    assert stored.spans(1, 41) == [(1, 2), (3, 5), (10, 12), (20, 22)]
    assert stored.timeline(1, 41).is_exact(41)
    # What no event touched was there from the first, but more may have been.
    assert stored.spans(1, 15) == [(1, 2), (3, 5), (10, 12)]
    assert not stored.timeline(1, 15).is_exact(15)


def test_a_snapshot_across_an_exec_is_not_believed(stored):
    stored.feed(
        e.SnapshotBegin(10, 1), *launch(20, 1), e.Snapshot(40, 1, [pages(1, 5, 40)], {1: "old"})
    )
    assert stored.spans(1, 15) == stored.spans(1, 45) == []


def test_after_a_loss_only_what_proc_confirms_is_trusted(stored):
    stored.feed(*launch(10, 1), mmap(20, 1, 1, 2), mmap(21, 1, 5, 6), e.Overflow(100, 200))
    assert stored.tracker.inexact_pids() == {1}
    truth = [pages(1, 2, 400), pages(5, 6, 400, OTHER)]
    stored.feed(e.SnapshotBegin(300, 1), e.Snapshot(400, 1, truth, {1: "program"}))
    timeline = stored.timeline(1, 150)
    assert not timeline.why_distrust(timeline.holder(1 * PAGE, 150), 150)
    assert "lost" in timeline.why_distrust(timeline.holder(5 * PAGE, 150), 150)
    assert [timeline.is_exact(time) for time in (50, 150, 450)] == [True, False, True]
    assert [event.mapping.backing for event in stored.tracker.take_code()] == [OTHER]


@pytest.mark.parametrize("met_ns", [50, 150])
def test_what_an_unread_process_mapped_before_a_loss_does_not_overrule_proc(stored, met_ns):
    stored.feed(*sorted([mmap(met_ns, 1, 1, 2), e.Overflow(100, 200)], key=lambda event: event[0]))
    stored.feed(e.SnapshotBegin(300, 1), e.Snapshot(400, 1, [pages(5, 6, 400)], {1: "p"}))
    assert stored.spans(1, 450) == [(5, 6)]
    assert stored.is_exact(1, 450)


def test_a_snapshot_begun_during_a_loss_closes_no_inexact_interval(stored):
    stored.feed(
        *launch(10, 1),
        e.Overflow(100, 500),
        e.SnapshotBegin(300, 1),
        e.Snapshot(600, 1, [], {1: "p"}),
    )
    assert stored.tracker.inexact_pids() == {1}


@pytest.mark.parametrize(("shown_at", "is_exact"), [(1, True), (5, True), (9, False)])
def test_a_move_while_proc_is_read_must_be_borne_out_by_it(stored, shown_at, is_exact):
    stored.feed(*launch(10, 1), mmap(20, 1, 1, 2), e.Overflow(100, 200), e.SnapshotBegin(300, 1))
    stored.feed(e.Moved(350, 1, 1, PAGE, PAGE, 5 * PAGE, PAGE))
    stored.feed(e.Snapshot(400, 1, [pages(shown_at, shown_at + 1, 400)], {1: "p"}))
    assert stored.is_exact(1, 450) == is_exact
    assert not is_exact or stored.spans(1, 450) == [(5, 6)]


def test_what_lay_under_a_hole_in_a_move_during_a_snapshot_stays(stored):
    stored.feed(*launch(10, 1), mmap(20, 1, 1, 2), mmap(21, 1, 5, 7), e.Overflow(100, 200))
    stored.feed(e.SnapshotBegin(300, 1), e.Moved(350, 1, 1, PAGE, 2 * PAGE, 5 * PAGE, 2 * PAGE))
    stored.feed(e.Snapshot(400, 1, [pages(1, 2, 400), pages(5, 7, 400)], {1: "p"}))
    assert stored.is_exact(1, 450)
    assert stored.spans(1, 450)[-1][1] == 7


def test_what_is_cut_off_the_stack_while_proc_is_read_is_not_the_stack(tmp_path):
    stored, whole = Stored(tmp_path), pages(10, 20, 400, STACK, 3)
    stored.feed(e.SnapshotBegin(100, 1), mmap(200, 1, 14, 15, ANONYMOUS, 7))
    stored.feed(e.Snapshot(400, 1, [whole], {1: "program"}, 0, 19 * PAGE))
    found = stored.timeline(1, 500).mappings_at(500)
    assert [mapping.backing for mapping in found] == [ANONYMOUS, ANONYMOUS, STACK]


def meet_with_heap(stored, time, *more):
    mappings = [pages(1, 9, time + 1, HEAP, 3), *more]
    stored.feed(e.SnapshotBegin(time, 1), e.Snapshot(time + 1, 1, mappings, {1: "p"}, heap=PAGE))


@pytest.mark.parametrize(
    "change",
    [
        munmap(30, 1, 4, 5),
        mmap(30, 1, 7, 9, ANONYMOUS, perms=0),
        mmap(30, 1, 11, 12, ANONYMOUS),
        e.Moved(30, 1, 1, 8 * PAGE, PAGE, 11 * PAGE, PAGE),
    ],
)
def test_a_heap_that_is_named_by_a_guessed_break_is_inexact_until_proc_is_read(stored, change):
    meet_with_heap(stored, 10)
    stored.feed(change)
    assert stored.tracker.inexact_pids() == {1}
    meet_with_heap(stored, 50)
    assert [stored.is_exact(1, time) for time in (20, 40, 60)] == [True, False, True]


def test_nothing_is_guessed_above_other_anonymous_memory_or_once_a_brk_is_seen(stored):
    meet_with_heap(stored, 10, pages(20, 21, 11, ANONYMOUS))
    stored.feed(mmap(20, 1, 30, 31, ANONYMOUS))
    stored.feed(e.MapFixedBegin(30, 1, 1, 9 * PAGE, 12 * PAGE, is_brk=True))
    stored.feed(mmap(31, 1, 9, 12, ANONYMOUS), munmap(40, 1, 4, 5))
    assert stored.is_exact(1, 50)
    assert heap_parts(stored, 50) == [(1, 4), (5, 9), (9, 12)]


def test_with_no_probe_code_that_was_replaced_unseen_is_distrusted_since_the_last_reading(tmp_path):
    stored, vdso = Stored(tmp_path, hook=None), pages(90, 91, 11, VDSO)
    stored.feed(e.Exec(10, 1, "p"), mmap(20, 1, 1, 2), mmap(21, 1, 5, 6), e.Mmap(22, 1, 1, vdso))
    for time, backing in ((100, LIB), (300, OTHER)):
        truth = [pages(1, 2, time), pages(5, 6, time, backing), vdso]
        stored.feed(e.SnapshotBegin(time - 1, 1), e.Snapshot(time, 1, truth, {1: "p"}))

    def is_trusted(page, time):
        timeline = stored.timeline(1, time)
        return not timeline.why_distrust(timeline.holder(page * PAGE, time), time)

    assert [is_trusted(5, time) for time in (50, 200, 350)] == [True, False, True]
    assert is_trusted(1, 200)


def test_over_its_budget_a_process_keeps_its_code_and_is_settled_only_once_it_is_calm(stored):
    def read(time, *mappings):
        return e.SnapshotBegin(time, 1), e.Snapshot(time + 1, 1, list(mappings), {1: "program"})

    code, data = pages(1, 2, 0), pages(5, 6, 0, OTHER, 3)
    stored.feed(*launch(1, 1), mmap(5, 1, 1, 2), mmap(6, 1, 3, 4, OTHER, 3), e.Budget(10, 1, True))
    assert (stored.tracker.inexact_pids(), stored.tracker.is_inexact(1)) == (set(), True)
    stored.feed(*read(20, code, data), e.Budget(30, 1, False))
    assert (stored.tracker.inexact_pids(), stored.spans(1, 25)) == ({1}, [(1, 2), (5, 6)])
    stored.feed(*read(40, code))
    assert [stored.is_exact(1, time) for time in (9, 10, 25, 35, 45)] == [1, 0, 0, 0, 1]
    timeline = stored.timeline(1, 15)
    reasons = [timeline.why_distrust(timeline.holder(page * PAGE, 15), 15) for page in (1, 3)]
    assert list(map(bool, reasons)) == [False, True]


def test_proc_adds_no_code_while_changes_to_code_are_left_out(stored):
    stored.feed(*launch(1, 1), e.Budget(10, 1, True, True), e.SnapshotBegin(20, 1))
    stored.feed(e.Snapshot(21, 1, [pages(1, 2, 0)], {1: "program"}))
    assert stored.spans(1, 25) == []
