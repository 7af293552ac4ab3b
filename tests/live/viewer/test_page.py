"""The viewer's timeline, flame graph and tables, in a real browser."""

import re
import shutil
import sys
from array import array
from datetime import datetime
from pathlib import Path
from zoneinfo import ZoneInfo

import pytest

from harness import NO_PROBE, wait_until
from odd_names import NAMES
from perfmapd.escapes import printable
from perfmapd.query.load.writer import store_loads
from perfmapd.store.load_file import read_load, write_load
from perfmapd.store.summary import read_summary, write_summary
from viewing import CONTAINER, LAPTOP, serving, stamp

PLOT = "#timeline .plot"
WEB, ODD_NAMES = (f"{Path(sys.executable).name} {script}" for script in ("web.py", "odd_names.py"))


def times_of(host, symbol):
    return [s["wall_ns"] for s in host.samples if symbol in (f["symbol"] for f in s["stack"])]


def around(host, symbol):
    times = times_of(host, symbol)
    return {"since": stamp(times[0]), "until": stamp(times[-1] + 10**6)}


def backdated(host, folder, earlier_ns, factor=1):
    """Copies the recording, with its first run earlier, and so many times the counts of samples."""
    state = shutil.copytree(host.state, folder / "state")
    for segment in state.glob("segments/*"):
        summary = read_summary(segment)
        shift_ns, syncs = earlier_ns * (summary.run == 1), summary.clock_syncs
        copy = summary._replace(
            clock_syncs=[s._replace(wall_offset_ns=s.wall_offset_ns - shift_ns) for s in syncs],
            totals=summary.totals._replace(samples=summary.totals.samples * factor),
            earlier_samples=summary.earlier_samples * factor,
        )
        write_summary(segment, copy)
    store_loads(state)
    for segment in state.glob("segments/*"):
        cells = array("I", (rollup := read_load(segment)).cells)
        cells[5::6] = array("I", (count * factor for count in cells[5::6]))
        write_load(segment, rollup._replace(cells=cells.tobytes()))
    return state


def count_between(host, since_ns, until_ns):
    return sum(since_ns <= sample["wall_ns"] < until_ns for sample in host.samples)


def test_the_timeline_has_clock_times_cores_and_each_program(tab, host):
    assert tab.go().samples() == len(host.samples)
    assert len(ticks := tab.text("#timeline .axis").split()) > 1
    assert all(re.fullmatch(r"[\d:.]{8,12}", tick) for tick in ticks)
    assert tab.text("#timeline .scale").endswith(" cores")
    for program in ("split", WEB, ODD_NAMES):
        assert program in tab.text("#legend")
    middle_ns = (times := times_of(host, "sixty"))[len(times) // 2]
    assert re.search(r"\n[\d.]+ cores  split$", tab.point(PLOT, tab.part_at(middle_ns)))
    assert "web.service" in tab.choose("#by", "unit").text("#legend")


def test_gaps_losses_and_crashes_are_marked_and_explained(tab, host):
    lost = host.status()["lost_by_cause"]["sample_ring"]
    assert f"{lost:,} sample_ring" in tab.go().text("#summary")
    for kind, words in (("gap", "was not running"), ("crash", "crasher"), ("loss", "samples (")):
        assert words in tab.point(f"#timeline .{kind} >> nth=-1", 0.5, 0.4)
    text = tab.press("3").text("#incidents")
    for words in ("ended by SIGSEGV", "was unmapped", "free_buffer", "sample_ring", "not running"):
        assert words in text
    tab.click(tab["#incidents .crash"].get_by_text("Show stacks"))
    assert tab["#stacks"].is_visible()


def test_a_window_is_dragged_typed_and_zoomed_and_its_counts_follow(tab, host):
    whole = tab.go().window_ns()
    start, end = (tab.part_at(times_of(host, symbol)[9]) for symbol in ("thirty", "local"))
    window = tab.drag(PLOT, (start, 0.5), (end, 0.5)).window_ns()
    assert tab.samples() == count_between(host, *window) < len(host.samples)
    assert not tab.frame("sixty").count()
    tab.frame("all").hover()
    before = tab.samples("#tip")
    assert tab.press("-").samples("#tip") == tab.samples() > before  # the pointer has not moved
    assert tab.press("0").window_ns() == whole
    tab.point(PLOT, 0.3)
    tab.page.mouse.wheel(0, -300)
    wait_until(lambda: tab.ready().window_ns() != whole)
    tab.fill("#since", stamp(first_ns := times_of(host, "ten")[0])[11:23], "Enter")
    assert tab.window_ns()[0] == first_ns // 10**6 * 10**6
    assert tab.fill("#until", "teatime", "Enter")["#until"].get_attribute("aria-invalid") == "true"


def test_a_month_zooms_to_a_second(opened, host, tmp_path):
    month_ns = 30 * 86_400 * 10**9
    state = backdated(host, tmp_path, month_ns)
    with serving("--state-dir", state, "--no-open") as url:
        tab = opened(url).go()
        assert re.match(r"\w{3}, \w{3} \d+\n", tab.text("#timeline .axis"))
        assert WEB in tab.text("#legend")
        since_ns = times_of(host, "sixty")[0] // 10**9 * 10**9
        for end, wall_ns in (("#since", since_ns), ("#until", since_ns + 10**9)):
            tab.fill(end, stamp(wall_ns - month_ns), "Enter")
        assert tab.samples() == count_between(host, since_ns, since_ns + 10**9) > 0


def test_a_long_window_opens_on_its_end_and_says_so(opened, host, tmp_path):
    state = backdated(host, tmp_path, 86_400 * 10**9, factor=10**5)
    with serving("--state-dir", state, "--no-open") as url:
        tab = opened(url).go()
        assert "so the stacks are of its last" in tab.text("#banner")
        assert 0 < tab.samples() < len(host.samples)
        assert tab.click("text=Read all of it").samples() == len(host.samples)


def test_clock_times_are_in_the_browsers_zone(opened, served, host):
    tab = opened(served, timezone_id="Asia/Kathmandu").go()
    began = datetime.fromtimestamp(host.status()["started_wall_ns"] // 10**9, ZoneInfo("Etc/UTC"))
    local = began.astimezone(ZoneInfo("Asia/Kathmandu"))
    assert tab.page.input_value("#since").startswith(f"{local:%F %T}")


@pytest.mark.slow
def test_each_filter_takes_what_the_terminal_does(tab, host):
    split = next(sample for sample in host.samples if sample["symbol"] == "sixty")
    for menu, value, flags in (
        ("#process", f"pid:{split['pid']}", ("--pid", split["pid"])),
        ("#process", "program:split", ("--comm", "split")),
        ("#thread", str(split["tid"]), ("--tid", split["tid"])),
        ("#unit", "web.service", ("--unit", "web")),
        ("#container", CONTAINER, ("--container", CONTAINER)),
    ):
        assert tab.go().choose(menu, value).samples() == len(host.ask("samples", *flags)) > 0
    assert tab.go().click(tab["#legend"].get_by_text(WEB)).frame("checkout").count()
    assert not tab.frame("sixty").count()


@pytest.mark.parametrize("event", ["off-cpu", "mapped-bytes"])
def test_waiting_and_memory_have_their_own_units(opened, served, host, tmp_path, event):
    (row, *_), flags = host.ask("report", "--event", event), ("--event", event)
    export = opened(host.export("html", tmp_path / "page.html", *flags).as_uri()).go()
    for tab in (opened(served).go().choose("#event", event), export):
        amount, unit = tab.text("#summary").split()[:2]
        whole = row["event_seconds"] or row["event_period"] / {"MiB": 2**20, "GiB": 2**30}[unit]
        assert float(amount) == pytest.approx(whole, rel=0.01)
        assert tab.text("#timeline .scale").endswith("threads" if unit == "s" else "B/s")


def test_the_flame_graph_zooms_inverts_and_shows_inlined_frames(tab, host):
    whole = tab.go().frame("all").bounding_box()["width"]
    shares = {row["symbol"]: row["total_share"] for row in host.ask("report")}
    sixty = tab.frame("sixty")
    assert sixty.bounding_box()["width"] == pytest.approx(shares["sixty"] * whole, abs=2)
    sixty.hover()
    assert tab.samples("#tip") == host.totals["sixty"]
    assert tab.click(sixty).frame("sixty").bounding_box()["width"] == pytest.approx(whole)
    assert not tab.frame("innermost").count()
    assert "inlined" in tab.click("#unzoom").frame("innermost").get_attribute("class")
    assert not tab.click("#inlined").frame("innermost").count()
    inverted_y = tab.click("#invert").frame("local").bounding_box()["y"]
    upright_y = tab.click("#invert").frame("local").bounding_box()["y"]
    assert inverted_y < upright_y


def test_the_flame_graph_opens_on_hot_code_that_is_deeper_than_the_window(served_tab):
    tab = served_tab.go(program=ODD_NAMES)
    hot, window = tab.frame(NAMES[2]).bounding_box(), tab["#flames-window"].bounding_box()
    assert tab.frame("all").bounding_box()["y"] < window["y"]
    assert window["y"] < hot["y"] < window["y"] + window["height"] - hot["height"]


def test_the_table_sorts_and_a_function_has_callers_and_callees(tab, host):
    report = host.ask("report", "--comm", "split")
    shares = [[f"{row[key]:.1%}" for key in ("self_share", "total_share")] for row in report]
    assert tab.go(program="split").table()[0] == [*shares[0], "sixty"]
    totals = [float(row[1][:-1]) for row in tab.click("#functions th >> text=Total").table()]
    assert totals == sorted(totals, reverse=True)
    assert [row[1] for row in tab.click(tab.row("thirty")).table("#function")] == ["main"]
    tab.click(tab.row("main", "#function")).click("#function >> text=Callees")
    assert [row[1] for row in tab.table("#function")][:3] == ["sixty", "thirty", "ten"]


@pytest.mark.parametrize(
    ("function", "line", "text"),
    [("find_stock", "13", "# the slow line"), ("innermost", "5", "// line 5")],
)
def test_a_function_has_its_source_lines(tab, function, line, text):
    tab.go().fill("#search", f"/^{function}$/", "Enter").click("#function >> text=Source")
    assert tab.text("#function .hottest").split("\t")[2] == line
    is_export = tab.url.startswith("file:")
    assert ("holds no source text" if is_export else text) in tab.text("#function")


def test_two_windows_are_compared(tab, host):
    tab.go(**around(host, "sixty"), program="split").click("#compare")
    assert "Now choose the window" in tab.text("#banner")
    later = around(host, "thirty")
    tab.fill("#until", later["until"], "Enter").fill("#since", later["since"], "Enter")
    assert {(row[0][0], row[-1]) for row in tab.table()[:2]} == {
        ("+", "thirty"),
        ("\u2212", "sixty"),
    }
    assert "more" in tab.frame("thirty").get_attribute("class")


def test_search_takes_text_files_and_patterns_and_goes_to_its_hits(tab, host):
    tab.go().fill("#search", "/^(SIX|thir)ty$/i")
    assert tab.samples("#matched") == host.totals["sixty"] + host.totals["thirty"]
    assert [row[2] for row in tab.table()] == ["sixty", "thirty"]
    for hit in ("sixty", "thirty", "sixty"):
        assert tab.press("Enter").text("#function h2") == hit
    assert tab.fill("#search", "[BOLD]").samples("#matched") == host.totals[NAMES[3]]
    assert {"checkout", "find_stock"} < {row[2] for row in tab.fill("#search", "shop.py").table()}
    assert tab.fill("#search", "/(six/").text("#matched").startswith("That pattern is broken")


def test_the_url_holds_the_view_through_reload_and_back(tab):
    def view(tab):
        return tab.window_ns(), tab.text("#summary"), tab.text("#flames"), tab.table()

    first = view(tab.go())
    tab.drag(PLOT, (0.02, 0.5), (0.7, 0.5)).choose("#unit", "web.service").click("#invert")
    last = view(tab.click("#functions th >> text=Total"))
    tab.page.reload()
    assert view(tab.ready()) == last != first
    for _ in range(4):
        tab.page.go_back()
    assert view(tab.ready()) == first


def test_the_keyboard_reaches_a_frame_and_copies_its_name(tab):
    tab.go(program="split")["#flames-window"].focus()
    for _ in range(10):
        if tab.press("ArrowDown").text("#flames .cursor") == "sixty":
            break
    assert tab.press("ArrowRight", "Enter", "c").text("#function h2") == "thirty"
    assert tab.clipboard() == "thirty"
    assert tab.press("Escape").frame("sixty").count()
    assert tab.press("?")["#keys"].is_visible()


def test_markup_in_a_name_is_shown_as_text(tab):
    tab.go(program=ODD_NAMES)
    for name in NAMES:
        assert tab.frame(printable(name)).count()
    tab.click(tab.frame(NAMES[1])).frame(NAMES[1]).hover()
    assert tab.text("#tip").startswith(NAMES[1])
    assert tab.text("#function h2") == NAMES[1]
    assert tab.page.title().startswith("cpu-clock on ")
    assert not tab["img"].count()


def test_the_page_follows_dark_mode_and_fits_a_small_screen(served_tab):
    tab, paper = served_tab.go(), "() => getComputedStyle(document.documentElement).backgroundColor"
    assert tab.page.evaluate(paper) == "rgb(255, 255, 255)"
    tab.page.emulate_media(color_scheme="dark")
    assert max(map(int, re.findall(r"\d+", tab.page.evaluate(paper)))) < 40
    size = "() => [document.documentElement.scrollWidth, document.documentElement.scrollHeight]"
    for key, area in (("1", "#flames-window"), ("2", "#space-window"), ("3", "#incidents")):
        assert tab.press(key).page.evaluate(size) == list(LAPTOP.values())
        assert tab[area].bounding_box()["height"] > 250


def test_an_empty_window_says_why(tab, host):
    (gap,) = host.status()["gaps"]
    within = {"since": stamp(gap["since_wall_ns"] + 10**7), "until": stamp(gap["until_wall_ns"])}
    for place, cause in (
        (within, "perfmapd was not running"),
        ({"since": "2020-01-01T00:00Z", "until": "2020-01-02T00:00Z"}, "outside the recording"),
        ({"pid": 4194303}, "pid 4194303"),
    ):
        assert cause in tab.go(**place).text("#empty")
        assert tab.samples() == 0


def test_an_empty_recording_opens(opened, record, spawn, tmp_path):
    recorder = record(*NO_PROBE, "--pid", spawn("sleep", 60).pid).begun().stop()
    with serving(*recorder.where(), "--no-open") as url:
        for tab in map(opened, (url, recorder.export("html", tmp_path / "page.html").as_uri())):
            assert tab.go().samples() == 0
            assert "There are no samples" in tab.text("#empty")
            assert "There are no samples" in tab.press("2").text("#space-empty")
            assert "no crash, loss or gap" in tab.press("3").text("#incidents")


def test_the_page_follows_a_recorder_and_outlives_it(opened, record, build, spawn):
    recorder = record(*NO_PROBE, "--freq", 99, "--pid", spawn(build("split.c"), 900).pid).begun()
    with serving(*recorder.where(), "--no-open") as url:
        tab = opened(url).go().click("#live")
        count, (_, until_ns) = tab.samples(), tab.window_ns()
        wait_until(lambda: tab.ready().window_ns()[1] > until_ns and tab.samples() > count)
        recorder.stop()
        tab["#live"].wait_for(state="hidden")
        assert tab.ready().press("0").samples() == recorder.status()["samples"]
