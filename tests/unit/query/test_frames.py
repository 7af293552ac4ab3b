"""Frames have kinds, and one rule hides the kernel's from an ordinary user."""

import pytest

from perfmapd.model.frames import (
    CALLERS_MARKER,
    GAP_MARKER,
    KERNEL_MARKER,
    LOWEST_MARKER,
    RUNTIME_MARKER,
    USER_MARKER,
    FrameKind,
    frames_of,
    is_kernel_address,
)
from perfmapd.native.samples import ENDS_AT_ENTRY, UNSAMPLED_IP
from perfmapd.query.access import KernelAccess
from perfmapd.query.context import Viewer

KERNEL, NATIVE, NAMED = FrameKind.KERNEL, FrameKind.NATIVE, FrameKind.NAMED
TEXT, KERNEL_TEXT = 0x401000, 0xFFFFFFFF81000000


def test_a_stack_divides_at_the_user_marker_and_a_return_address_is_named_by_its_call():
    callers = [KERNEL_TEXT + 16, USER_MARKER, TEXT, TEXT + 32, ENDS_AT_ENTRY]
    assert list(frames_of(KERNEL_TEXT, True, callers)) == [
        (KERNEL, KERNEL_TEXT, KERNEL_TEXT),
        (KERNEL, KERNEL_TEXT + 16, KERNEL_TEXT + 15),
        (NATIVE, TEXT, TEXT),
        (NATIVE, TEXT + 32, TEXT + 31),
    ]


def test_pythons_frames_take_their_evaluators_place_and_past_a_gap_they_take_none():
    inner = [TEXT + 32, RUNTIME_MARKER, 7, 8, CALLERS_MARKER, TEXT + 64]
    assert frames_of(TEXT, False, [*inner, GAP_MARKER, RUNTIME_MARKER, 9]) == [
        (NATIVE, TEXT, TEXT),
        (NAMED, TEXT + 32, 7),
        (NAMED, TEXT + 32, 8),
        (NATIVE, TEXT + 64, TEXT + 63),
        (FrameKind.MARKER, 0, 0),
        (NAMED, 0, 9),
    ]


def test_an_address_after_a_marker_that_is_not_known_is_left_out():
    known = {KERNEL_MARKER: [KERNEL], USER_MARKER: [NATIVE], CALLERS_MARKER: [NATIVE]}
    known[GAP_MARKER] = [FrameKind.MARKER]
    for marker in set(range(LOWEST_MARKER, 2**64)) - {RUNTIME_MARKER}:
        kinds = [kind for kind, _, _ in frames_of(TEXT, False, [marker, TEXT])]
        assert kinds == [NATIVE, *known.get(marker, [])]
        assert not is_kernel_address(marker)


@pytest.mark.parametrize(("user", "is_shown"), [(None, True), ((1000, 1000), False)])
def test_only_an_ordinary_user_is_denied_the_kernels_names_callers_and_addresses(user, is_shown):
    access = KernelAccess(Viewer(user))
    assert access.shows_name(KERNEL) == is_shown
    assert access.shows_frame(KERNEL, is_leaf=False) == is_shown
    assert access.shows_address(KERNEL_TEXT, NATIVE) == is_shown
    assert access.shows_address(TEXT, KERNEL) == is_shown
    assert access.shows_frame(KERNEL, is_leaf=True)
    assert access.shows_address(TEXT)
    assert access.shows_address(UNSAMPLED_IP)
