"""The parsers and the arithmetic of `push`."""

import os
from itertools import pairwise
from pathlib import Path

import pytest
from hypothesis import given
from hypothesis import strategies as st

from perfmapd.errors import UsageError
from perfmapd.push import kubernetes
from perfmapd.push.credentials import parse_headers
from perfmapd.push.transport import Transport
from perfmapd.push.windows import SETTLING_NS, Cursor, windows

UID, CONTAINER = "0f8c2f7e-1b2a-4c3d-9e8f-123456789abc", "ab" * 32


@given(st.text())
def test_any_text_gives_headers_that_can_be_sent_or_a_message_without_it(text):
    try:
        headers = parse_headers(f"{text}hunter2", Path("file"))
    except UsageError as error:
        headers = {"": str(error).replace("\n", "")}
        assert "hunter2" not in headers[""]
    assert all((key + value).isprintable() and value.isascii() for key, value in headers.items())


def test_headers_do_not_cross_a_network_in_the_clear(tmp_path):
    # A Transport connects to nothing until it is given a request.
    (headers := tmp_path / "headers").write_text("Authorization: Bearer x")
    with pytest.raises(UsageError, match="in the clear"):
        Transport("http://profiles.invalid", "/ingest", headers, None, False)
    for url in ("http://profiles.invalid/a/", "http://profiles.invalid/a/ingest?key=x"):
        transport = Transport(url, "/ingest", headers, None, True)
        assert transport.name == "http://profiles.invalid/a/ingest"


@pytest.mark.parametrize(
    "cgroup",
    [
        f"/kubepods/burstable/pod{UID}/{CONTAINER}",
        f"/kubepods.slice/kubepods-pod{UID.replace('-', '_')}.slice/crio-{CONTAINER}.scope",
    ],
)
def test_a_pod_is_found_by_either_folder_and_remembered(cgroup, tmp_path, monkeypatch):
    monkeypatch.setattr(kubernetes, "LOGS", tmp_path)
    (pods := kubernetes.Pods()).look()
    assert pods.of(cgroup, CONTAINER) == ("", "", UID, "")
    os.makedirs(tmp_path / f"pods/shop_web-1_{UID}")
    pods.look()
    assert pods.of(cgroup, CONTAINER) == ("", "web-1", UID, "shop")
    os.makedirs(log := tmp_path / f"containers/web-1_shop_side-car-{CONTAINER}.log")
    pods.look()
    log.rmdir()
    pods.look()
    assert pods.of(cgroup, CONTAINER) == ("side-car", "web-1", UID, "shop")


@given(
    st.lists(st.integers(1, 4 * SETTLING_NS), min_size=1, max_size=4),
    st.lists(st.floats(0, 1), max_size=6),
    st.integers(SETTLING_NS // 5, 3 * SETTLING_NS),
)
def test_windows_cover_each_segment_once_however_it_grows(lengths, looks, length_ns):
    starts = [sum(lengths[:index]) + 1 for index in range(len(lengths) + 1)]

    def segments_at(now_ns, has_stopped):
        common = {"boot_id": "b", "run": 1}
        return [
            common
            | {"number": number, "segment_ns": start, "since_ns": start}
            | {"until_ns": min(end, now_ns), "ended": end < now_ns or has_stopped}
            for number, (start, end) in enumerate(pairwise(starts), 1)
            if start <= now_ns
        ]

    found, cursor = [], Cursor.before(segments_at(1, False)[0])
    moments = [(max(int(part * starts[-1]), 1), False) for part in sorted(looks)]
    for now_ns, has_stopped in [*moments, (starts[-1], True)]:
        for window in windows(segments_at(now_ns, has_stopped), cursor, length_ns, None):
            end_ns = window.until_ns or window.segment["until_ns"]
            assert has_stopped or end_ns <= now_ns - SETTLING_NS
            found.append(window)
            cursor = window.end
    for number in range(1, len(lengths) + 1):
        own = [window for window in found if window.segment["number"] == number]
        assert (own[0].since_ns, own[-1].until_ns) == (None, None)
        assert all(one.until_ns + 1 == other.since_ns for one, other in pairwise(own))
