"""The viewer's picture of an address space, in a real browser."""

import re

from odd_names import NAMES
from perfmapd.escapes import printable
from viewing import stamp


def own_samples(host, symbol):
    return [sample for sample in host.samples if sample["symbol"] == symbol]


def test_functions_that_held_one_address_in_turn_line_up_with_the_timeline(tab, host):
    own = {name: own_samples(host, name) for name in NAMES}
    first, last = own[NAMES[0]][0], own[NAMES[3]][-1]
    window = {"since": stamp(first["wall_ns"] - 10**8), "until": stamp(last["wall_ns"] + 10**8)}
    tab.go(tab="space", space=first["pid"], **window)
    plot, space = (tab[area].bounding_box() for area in ("#timeline .plot", "#space-window"))
    assert tab.text("#space .axis") == tab.text("#timeline .axis")

    def tip_at(name, y):
        x = plot["x"] + tab.part_at(own[name][len(own[name]) // 2]["wall_ns"]) * plot["width"]
        tab.page.mouse.move(x, space["y"] + y)
        return tab.text("#tip")

    levels = range(5, int(space["height"]), 15)
    level = next(y for y in levels if tip_at(NAMES[2], y).startswith(NAMES[2])) + 15
    for name in NAMES:
        assert tip_at(name, level).startswith(f"{printable(name)}\nin [anonymous]\n")
        assert tab.samples("#tip") == len(own[name])
    tab.drag("#space-window", *((0.5, (level + by) / space["height"]) for by in (0, 10)))
    assert NAMES[2] in tip_at(NAMES[2], 5)
    assert NAMES[2] in tip_at(NAMES[2], space["height"] - 5)


def test_a_mapping_shows_its_size_samples_times_and_makers(tab, host):
    (sample, *_) = samples = own_samples(host, "greet")
    at = "--at", stamp(sample["wall_ns"] + 10**6)
    (row,) = (
        m
        for m in host.ask("maps", sample["pid"], *at)
        if m["perms"] == "r-xp" and m["path"] == sample["path"]
    )
    tab.go(tab="space", space=sample["pid"]).fill("#search", sample["ip"], "Enter")
    text, size = tab.text("#mapping"), int(row["end"], 16) - int(row["start"], 16)
    assert f"{row['start']}-{row['end']} r-xp" in text
    assert (
        f"{size >> 10} KiB, {sum(s['path'] == row['path'] for s in host.samples)} samples" in text
    )
    began, ended = re.findall(r"(?:began|ended) (\S+) (\S+\.\d{9})", text)
    assert "T".join(began) < stamp(sample["wall_ns"] + 10**6)
    assert "T".join(ended) > stamp(samples[-1]["wall_ns"])[:23]
    order = ["Mapped by", "dlopen", "Ended by", "dlclose"]
    assert sorted(order, key=text.index) == order
    assert tab.click("#mapping >> text=Copy address").clipboard() == row["start"]
    tab.page.reload()
    assert tab.ready().text("#mapping") == text
    assert tab.fill("#search", "/PLUGIN$/i").text("#matched").startswith("1 rectangle")


def test_a_mapping_that_outlasts_the_window_says_so(opened, record, build, spawn, tmp_path):
    recorder = record("--pid", spawn(build("split.c"), 900).pid, "--duration", "0.3s").wait()
    tab = opened(recorder.export("html", tmp_path / "page.html").as_uri()).go(tab="space")
    text = tab.fill("#search", "/split$/", "Enter").text("#mapping")
    assert "was already there at" in text
    assert "had not ended by" in text


def test_data_mappings_are_shown_on_request(served_tab, host):
    tab = served_tab.go(tab="space", space=own_samples(host, "sixty")[0]["pid"], search="[stack]")
    assert tab.text("#matched").startswith("0 rectangles")
    assert not tab.click("#data-mappings").text("#matched").startswith("0 rectangles")


def test_data_samples_are_drawn_among_all_mappings(opened, data_run, tmp_path):
    recorder, toucher = data_run()
    toucher.poke(toucher.map(4096))
    (event,) = recorder.status()["data_events"][:1]
    page = recorder.export("html", tmp_path / "page.html", "--event", event)
    drawn = opened(page.as_uri()).go(tab="space").text("#drawn")
    rectangles, points = map(int, re.findall(r"\d+", drawn))
    assert rectangles >= len(recorder.ask("maps", toucher.pid)) - 2
    assert points > 20
