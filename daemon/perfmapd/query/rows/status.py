"""The answer to `status`."""

from typing import TypedDict


class UserHistoryRow(TypedDict):
    """How far back a user's history of data mappings reaches, where that is less than samples."""

    uid: int
    since_wall_ns: int


class GapRow(TypedDict):
    """A stretch of time of which the recording has nothing."""

    cause: str
    since_wall_ns: int
    until_wall_ns: int


class CrowdingRow(TypedDict):
    """A process that has nearly as many mappings as vm.max_map_count, the limit, allows."""

    pid: int
    comm: str | None
    mappings: int
    limit: int


class CountsRow(TypedDict):
    """The counters of store/totals.py."""

    samples: int
    data_samples: int
    skipped_samples: int
    unstored_samples: int
    map_events: int
    processes: int
    unsecured_binaries: int
    unexplained_changes: int
    jit_functions: int
    skipped_jit_records: int
    refused_jit_files: int
    complete_stacks: int
    truncated_stacks: int
    too_deep_stacks: int
    fallback_stacks: int
    python_stacks: int
    java_stacks: int
    map_stacks: int
    skipped_map_stacks: int
    waits: int
    crashes: int


class StatusRow(CountsRow):
    """The answer to `status`. The fields from `paused` on are empty unless a recorder answers."""

    recording: bool
    event: str
    unmap_source: str
    lost: int
    lost_by_cause: dict[str, int]
    lost_samples: int
    worker_failures: dict[str, int]
    lost_python_stacks: dict[str, int]
    lost_java_stacks: dict[str, int]
    python_problem: str | None
    takes_map_stacks: bool
    wait_source: str | None
    wait_threshold_ns: int | None
    near_max_map_count: list[CrowdingRow]
    events: list[str]
    event_units: dict[str, str]
    frequency: int | None
    period: int | None
    call_graph: str
    stack_size: int | None
    samples_kernel: bool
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
    history_wall_ns: int
    history_by_user: list[UserHistoryRow]
    expired_samples: int
    missing_samples: int
    gaps: list[GapRow]
    sees_everything: bool
    paused: str | None
    lag_ns: int | None
    disk_bytes: int | None
    max_size: int | None
    max_age_ns: int | None
    sample_days: float | None
    history_days: float | None
    stalled_workers: list[str]
