"""The rows of every answer, as `perfmapctl --json` prints them and `Client` returns them.

docs/asking.md says what the fields mean, and service/io.perfmapd.varlink declares the same for
the socket. Addresses are hex strings. This module imports nothing, so that a client starts fast.
"""

from typing import TypedDict


class GapRow(TypedDict):
    """A stretch of time of which the recording has nothing."""

    cause: str
    since_wall_ns: int
    until_wall_ns: int


class StatusRow(TypedDict):
    """The answer to `status`. The last five fields are null unless a recorder answers."""

    recording: bool
    event: str
    unmap_source: str
    samples: int
    map_events: int
    lost: int
    processes: int
    lost_by_cause: dict[str, int]
    lost_samples: int
    unsecured_binaries: int
    unexplained_changes: int
    skipped_samples: int
    jit_functions: int
    skipped_jit_records: int
    refused_jit_files: int
    events: list[str]
    event_units: dict[str, str]
    frequency: int | None
    period: int | None
    call_graph: str
    stack_size: int | None
    complete_stacks: int
    truncated_stacks: int
    too_deep_stacks: int
    fallback_stacks: int
    samples_kernel: bool
    data_samples: int
    data_events: list[str]
    data_method: str | None
    data_period: int | None
    records_physical: bool
    unmap_hook: str | None
    unmap_reason: str
    target: str
    state_dir: str
    host: str
    architecture: str
    kernel: str
    started_ns: int
    tracked_ns: int
    wall_offset_ns: int
    started_wall_ns: int
    tracked_wall_ns: int
    expired_samples: int
    missing_samples: int
    gaps: list[GapRow]
    sees_everything: bool
    paused: str | None
    lag_ns: int | None
    disk_bytes: int | None
    max_size: int | None
    max_age_ns: int | None
