"""The HTML export, in a real browser."""

import re

import pytest

from harness import PIPES, Puppet, plugin, require_root
from odd_names import NAMES
from perfmapd.escapes import printable


@pytest.fixture
def opened(browser):
    """With no network. A complaint, or a request for anything else, fails the test."""
    context = browser.new_context(offline=True, viewport={"width": 1400, "height": 1300})
    page, complaints = context.new_page(), []
    page.on("console", lambda message: complaints.append(message.text))
    page.on("pageerror", complaints.append)

    def opened(path):
        page.on("request", lambda r: r.url == path.as_uri() or complaints.append(r.url))
        page.goto(path.as_uri())
        page.locator("body.ready").wait_for()
        return page

    yield opened
    context.close()
    assert not complaints


@pytest.fixture
def page(opened, varied, tmp_path):
    return opened(varied.export("html", tmp_path / "page.html"))


def box(page, name):
    return page.locator("#flames div").get_by_text(name, exact=True).first


def number_in(page, selector):
    return int(re.search(r"([\d,]+) samples", page.inner_text(selector))[1].replace(",", ""))


def drag(page, selector, start, end):
    frame = page.locator(selector).bounding_box()
    for (x, y), press in ((start, page.mouse.down), (end, page.mouse.up)):
        page.mouse.move(frame["x"] + x * frame["width"], frame["y"] + y * frame["height"])
        press()


def test_it_zooms_and_searches_with_the_totals_of_report(page, varied):
    totals = {row["symbol"]: row["total"] for row in varied.report}
    assert number_in(page, "#summary") == len(varied.samples)
    assert re.search(
        rf"% with no name; lost: {varied.lost}( dropped)?$", page.inner_text("#summary")
    )
    box(page, "thirty").hover()
    assert number_in(page, "#tip") == totals["thirty"]
    whole = box(page, "all").bounding_box()["width"]
    share = totals["thirty"] / len(varied.samples)
    assert box(page, "thirty").bounding_box()["width"] == pytest.approx(share * whole, abs=2)
    box(page, "thirty").click()
    assert box(page, "thirty").bounding_box()["width"] == pytest.approx(whole)
    assert not box(page, "sixty").count()
    page.click("#unzoom")
    page.fill("#search", "/^(six|thir)ty$/")
    assert number_in(page, "#matched") == totals["sixty"] + totals["thirty"]
    assert {*page.locator("#flames .match").all_inner_texts()} - {""} == {"sixty", "thirty"}
    page.fill("#search", "[BOLD]")
    assert number_in(page, "#matched") == totals[NAMES[3]]


def test_the_strip_chooses_a_window(page, varied):
    first_ns, last_ns = (varied.samples[n]["time_ns"] for n in (0, -1))
    ten_ns = next(sample["time_ns"] for sample in varied.samples if sample["symbol"] == "ten")
    drag(page, "#strip", (start := (ten_ns - first_ns) / (last_ns - first_ns), 0.5), (0.999, 0.5))
    since_ns, until_ns = (first_ns + float(page.input_value(s)) * 1e9 for s in ("#since", "#until"))
    assert (since_ns - first_ns) / (last_ns - first_ns) == pytest.approx(start, abs=0.01)
    within = sum(since_ns <= sample["time_ns"] < until_ns for sample in varied.samples)
    box(page, "all").hover()
    assert number_in(page, "#tip") == number_in(page, "#chosen") == pytest.approx(within, abs=2)
    assert not box(page, "sixty").count()
    page.click("#all-time")
    assert number_in(page, "#chosen") == len(varied.samples)


def test_names_stay_text(page):
    for name in NAMES:
        assert box(page, printable(name)).count()
    box(page, NAMES[1]).hover()
    assert page.inner_text("#tip").startswith(NAMES[1])
    assert page.title().startswith("cpu-clock on ")
    assert not page.locator("img").count()


def test_functions_that_held_one_address_in_turn_stand_side_by_side(page, varied):
    first_ns, last_ns = (varied.samples[n]["time_ns"] for n in (0, -1))
    own = {name: [s for s in varied.samples if s["symbol"] == name] for name in NAMES}
    page.select_option("#process", label="{comm} ({pid})".format(**own[NAMES[0]][0]))
    page.locator("#space").scroll_into_view_if_needed()
    frame, axis = page.locator("#space").bounding_box(), 112

    def tip_at(name, y):
        time = (own[name][len(own[name]) // 2]["time_ns"] - first_ns) / (last_ns - first_ns)
        page.mouse.move(frame["x"] + axis + time * (frame["width"] - axis), frame["y"] + y)
        return page.inner_text("#tip")

    level = next(y for y in range(5, 440, 10) if tip_at(NAMES[2], y).count(NAMES[2] + "\n")) + 2
    for name in NAMES:
        assert [other for other in NAMES if printable(other) in tip_at(name, level)] == [name]
    assert "[anonymous]\n" in tip_at(NAMES[0], level)
    drag(page, "#space", (0.5, level / 440), (0.5, (level + 10) / 440))
    assert NAMES[2] in tip_at(NAMES[2], 20)
    assert NAMES[2] in tip_at(NAMES[2], 420)


def test_a_page_of_nothing_opens(opened, varied, tmp_path):
    page = opened(varied.export("html", tmp_path / "page.html", "--pid", 4194303))
    assert page.inner_text("#summary").startswith("0 samples")


def test_data_samples_are_drawn_among_all_mappings(opened, data_run, tmp_path):
    recorder, toucher = data_run()
    toucher.poke(toucher.map(4096))
    (event,) = recorder.status()["data_events"][:1]
    page = opened(recorder.export("html", tmp_path / "page.html", "--event", event))
    rectangles, points = map(int, re.findall(r"\d+", page.inner_text("#drawn")))
    assert rectangles >= len(recorder.ask("maps", toucher.pid)) - 2
    assert points > 20


def test_a_rectangle_shows_the_calls_that_began_and_ended_it(opened, record, build, tmp_path):
    require_root()
    run = record("--", build("puppet.c"), **PIPES)
    puppet = Puppet(run.process)
    puppet.do("plugin", 300, 0, 0, 0, plugin(build, "greet"), "greet")
    puppet.do("burn", 50)
    puppet.quit()
    page = opened(run.wait().export("html", tmp_path / "page.html"))
    page.locator("#space").scroll_into_view_if_needed()
    frame = page.locator("#space").bounding_box()

    def tip_at(y):
        page.mouse.move(frame["x"] + frame["width"] / 2, frame["y"] + y)
        return page.inner_text("#tip")

    tip = next(tip for tip in map(tip_at, range(5, 440, 5)) if "/plugin\n" in tip)
    order = ["begun by", "dlopen", "ended by", "dlclose"]
    assert sorted(order, key=tip.index) == order
