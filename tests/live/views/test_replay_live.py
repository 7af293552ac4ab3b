"""`replay` agrees with the recorder's own tracker."""

from harness import PAGE, SHORT_SEGMENTS, now, wait_until


def test_replay_gives_the_recorded_maps_across_segments(record, puppet):
    run = record("--pid", puppet.pid, prefix=SHORT_SEGMENTS).begun()
    moments = []
    for count in range(2, 5):
        address = puppet.do("mmap", 0, 4 * PAGE, count)
        puppet.do("munmap", address + PAGE, PAGE)
        moments.append(now())
        wait_until(lambda count=count: len(list(run.state.glob("segments/*"))) >= count)
    run.stop()
    for moment in moments:
        recorded = run.ask("maps", puppet.pid, "--at", moment)
        assert recorded
        replayed = run.ask("replay", puppet.pid, "--at", moment)
        assert replayed == [{"pid": puppet.pid} | row for row in recorded]
