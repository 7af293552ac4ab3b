"""The right answers for programs/frames.c."""

OMITTING = ("-O2", "-fomit-frame-pointer")
JIT = "JIT"
_SORTS = " sort compare" * 7
# What each shape runs through, among the program's own functions. Any stack is a start of it.
PATHS = {
    "qsort": "main repeat in_qsort" + _SORTS,
    "thread": "repeat in_qsort" + _SORTS,
    "signal": "main repeat in_signal handler spin",
    "other_stack": "main repeat in_other_stack handler spin",
    "vdso": "main repeat in_vdso",
    "plt": "main repeat in_plt",
    "kernel": "main repeat in_kernel",
    "realigned": "main repeat in_realigned realigned spin",
    "depths": "main repeat in_depths" + " descend" * 100 + " spin",
    "secret": "main repeat in_secret spin",
    "library": "main repeat in_library enter inner spin",
    "child": "main repeat in_child spin",
    "copied_text": "main repeat in_copied_text spin",
    "last_call": "main repeat in_last_call leave spin",
    "jit_leaf": f"main repeat in_jit_leaf {JIT}",
    "jit_frame": f"main repeat in_jit_frame {JIT} spin",
    "jit_stub": f"main repeat in_jit_stub {JIT} spin",
    "bare_frame": "main repeat in_bare_frame framed_code spin",
    "untabled": "main repeat in_untabled untabled_code spin",
    "unreadable": "main repeat in_unreadable unreadable_code spin",
}
_OWN = {name for path in PATHS.values() for name in path.split()}


def own_path(names):
    """Picks the program's own functions, root first, from a stack's names, which are leaf first."""
    return [name for name in reversed(names) if name in _OWN]


def names_in(sample):
    return [frame["symbol"] or (JIT if frame["path"] == "" else None) for frame in sample["stack"]]


def assert_right(shape, stacks, min_complete=0.99):
    """Checks stacks against a shape's path.

    Each stack is its names, and whether it is truncated. One that is may lack only its start.
    """
    expected = PATHS[shape].split()
    for names, is_truncated in stacks:
        path = own_path(names)
        starts = range(len(expected) + 1) if is_truncated else [0]
        assert any(path == expected[start : start + len(path)] for start in starts), (shape, names)
    assert any(expected[-1] in names or "sort" in names for names, _ in stacks), shape
    truncated = [names for names, is_truncated in stacks if is_truncated]
    assert len(truncated) <= (1 - min_complete) * len(stacks) + 2, (shape, truncated[:3])
