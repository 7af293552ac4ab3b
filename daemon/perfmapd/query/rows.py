"""The rows of every answer, as `perfmapctl --json` prints them and `Client` returns them.

docs/commands.md says what the fields mean, and service/io.perfmapd.varlink declares the same for
the socket. Addresses are hex strings. It imports only `typing`, so that a client starts fast.
"""

from typing import Generic, NotRequired, TypedDict, TypeVar

Row = TypeVar("Row")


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


class ProcessRow(TypedDict):
    """A row of `ps`."""

    pid: int
    ppid: int | None
    comm: str | None
    cmdline: str | None
    started_ns: int | None
    ended_ns: int | None
    samples: int
    data_samples: int
    started_wall_ns: int | None
    ended_wall_ns: int | None
    uid: int | None
    cgroup: str | None
    unit: str | None
    container_id: str | None
    event: str | None
    share: float
    seconds: float | None


class BackingFields(TypedDict):
    """What a mapping shows."""

    device: str | None
    inode: int | None
    path: str


class MappingFields(TypedDict):
    """A line of /proc/PID/maps."""

    start: str
    end: str
    perms: str
    offset: int
    device: str | None
    inode: int | None
    path: str


class MappingRow(MappingFields):
    """A row of `maps`."""

    exact: bool


class ChangeRow(TypedDict):
    """A row of `watch`."""

    time_ns: int
    wall_ns: int
    pid: int
    kind: str
    effect: str | None
    start: str
    end: str
    perms: str | None
    path: str | None
    moved_from: str | None
    moved_to: str | None


class PlaceRow(TypedDict):
    """A function, and a place in its source."""

    symbol: str | None
    file: str | None
    line: int | None


class LineFields(TypedDict, total=False):
    """What `--lines` adds to an address. `inlined` is innermost first."""

    file: str | None
    line: int | None
    inlined: list[PlaceRow]


class ObjectFields(TypedDict, total=False):
    """The memory object at a data address. A sample that is no data sample lacks these."""

    object_id: str | None
    object_offset: int | None
    object_kind: str | None
    object_name: str | None
    variable: str | None


class NameFields(LineFields):
    """An address and its name. An ordinary user sees no address of the kernel's."""

    address: str | None
    symbol: str | None
    path: str | None


class FrameRow(NameFields):
    """A frame of a sample's stack."""

    kind: str
    label: NotRequired[str]  # of a stripped function


class HistoryRow(ChangeRow):
    """A row of `history`."""

    stack: list[FrameRow] | None
    tid: int | None


class LeakRow(TypedDict):
    """A row of `leaks PID`."""

    bytes: int
    reserved_bytes: int
    touched_bytes: int | None
    mappings: int
    oldest_ns: int
    oldest_wall_ns: int
    age_ns: int
    stack: list[FrameRow] | None
    reason: str | None
    exact: bool


class GrowthRow(TypedDict):
    """A row of `leaks` with no pid."""

    pid: int
    comm: str | None
    growth_bytes: int
    bytes: int
    reserved_bytes: int
    mappings: int
    since_ns: int
    elapsed_ns: int
    exact: bool


class CrashRow(TypedDict):
    """A row of `crashes`."""

    pid: int
    comm: str | None
    tid: int | None
    thread: str | None
    time_ns: int
    wall_ns: int
    signal: str
    fatal_signal: str
    cause: str
    explanation: str
    address: str | None
    access: str | None
    stack: list[FrameRow] | None
    symbol: str | None
    path: str | None
    mapped_by: list[FrameRow] | None
    mapped_ns: int | None
    mapped_tid: int | None
    mapped_thread: str | None
    unmapped_by: list[FrameRow] | None
    unmapped_ns: int | None
    unmapped_tid: int | None
    unmapped_thread: str | None
    protected_by: list[FrameRow] | None
    protected_ns: int | None
    protected_tid: int | None
    protected_thread: str | None
    largest: list[LeakRow]
    growing: list[LeakRow]
    exact: bool


class ResolutionRow(NameFields, ObjectFields):
    """A row of `resolve`."""

    mapped: bool
    source: str | None
    backdated: bool
    mapped_ns: int | None
    mapped_by: list[FrameRow] | None
    unmapped_by: list[FrameRow] | None
    unmapped_ns: int | None
    reason: str | None
    exact: bool


class WakerRow(TypedDict):
    """The thread that ended a wait. One that was not being recorded has no name and no stack."""

    pid: int
    tid: int
    comm: str | None
    stack: list[FrameRow] | None


class EndingFields(TypedDict):
    """What ended a wait."""

    ended_by: str | None
    waker: WakerRow | None


class WaitRow(EndingFields):
    """A row of `waits`."""

    pid: int
    tid: int
    comm: str | None
    state: str
    since_ns: int
    since_wall_ns: int
    duration_ns: int
    began_earlier: bool
    goes_on: bool
    stack: list[FrameRow]


class SampleRow(ObjectFields):
    """A row of `samples`. The fields from `address` on are those of a data sample, or a wait."""

    time_ns: int
    wall_ns: int
    pid: int
    tid: int
    cpu: int
    comm: str | None
    event: str
    period: int
    ip: str | None
    symbol: str | None
    path: str | None
    source: str | None
    backdated: bool
    stack: list[FrameRow]
    truncated: bool | None
    truncation: str | None
    address: NotRequired[str | None]
    physical: NotRequired[str | None]
    page_size: NotRequired[int | None]
    latency: NotRequired[int | None]
    data_source: NotRequired[str | None]
    state: NotRequired[str]
    estimated: NotRequired[bool]
    goes_on: NotRequired[bool]
    ended_by: NotRequired[str | None]
    waker: NotRequired[WakerRow | None]


class ReportKey(TypedDict):
    """What tells the rows of a report apart. `--by` decides which fields are present."""

    symbol: str | None
    path: str | None
    label: NotRequired[str]  # of a stripped function
    build: NotRequired[str]  # with a label: the SHA-256 of its binary
    file: NotRequired[str | None]
    line: NotRequired[int | None]
    pid: NotRequired[int]
    tid: NotRequired[int]
    comm: NotRequired[str | None]
    cmdline: NotRequired[str | None]
    cgroup: NotRequired[str | None]
    unit: NotRequired[str | None]
    state: NotRequired[str]
    depth: NotRequired[int]  # in a tree


class ShareFields(TypedDict):
    """The cost of one row of a report."""

    self: int
    total: int
    self_share: float
    total_share: float
    self_seconds: float | None
    total_seconds: float | None
    self_cores: float | None
    total_cores: float | None
    backdated: int
    self_bytes: NotRequired[int]
    total_bytes: NotRequired[int]


class EventTotals(TypedDict):
    """The figures that all the rows of one event have in common."""

    event: str
    event_samples: int
    event_period: int
    event_seconds: float | None
    event_cores: float | None
    elapsed_seconds: float
    whole_job: bool
    unsampled_share: float
    unsampled_seconds: float | None
    unnamed_share: float
    lost_share: float


class ReportRow(ReportKey, ShareFields, EventTotals):
    """A row of `report`."""


class AnnotationRow(TypedDict):
    """A row of `annotate`: one source line of a function, or one instruction."""

    symbol: str
    path: str | None
    frame_kind: str
    event: str
    kind: str  # line or instruction
    file: str | None
    line: int | None
    self: int
    total: int
    self_share: float  # like the next, of the function's total
    total_share: float
    start: str | None  # of an instruction's function, which may have been compiled several times
    address: str | None
    bytes: str | None
    instruction: str | None
    inlined: str | None  # the function that was inlined there
    loaded_wall_ns: int  # when the earliest process that ran the function began
    in_container: bool


class ObjectRow(TypedDict):
    """A row of `report --by object`."""

    object_id: str | None
    kind: str | None
    name: str | None
    variable: str | None
    path: str | None
    pids: list[int]
    samples: int
    share: float
    latency: float | None
    event: str


class TallyFields(TypedDict):
    """A number of data samples, and the sum of their periods."""

    samples: int
    period: int


class AccessorRow(TallyFields):
    """A function that accessed a shared object."""

    symbol: str | None
    path: str | None


class RangeRow(TypedDict):
    """Where a process mapped a shared object."""

    start: str
    end: str
    object_offset: int


class SharerRow(TallyFields):
    """A process that mapped a shared object."""

    pid: int
    comm: str | None
    mappings: list[RangeRow]


class OffsetRow(TallyFields):
    """A page or cache line of a shared object."""

    object_offset: int
    pids: list[int]
    functions: list[AccessorRow]


class SharedRow(TallyFields):
    """A row of `shared`."""

    object_id: str
    kind: str
    name: str
    pids: list[int]
    touched_by: list[int]
    size: int
    shmid: int | None
    ipc_namespace: int | None
    processes: list[SharerRow]
    functions: list[AccessorRow]
    hottest: list[OffsetRow]


class PageRow(TallyFields):
    """A row of `pages`."""

    object_id: str
    object_offset: int
    physical: str | None
    first_ns: int
    last_ns: int
    first_wall_ns: int
    last_wall_ns: int
    pids: list[int]
    kind: str
    name: str
    page_size: int | None
    node: int | None


class SegmentFields(TypedDict):
    """The segment that a row came from. `segment_ns` is its start."""

    host: str
    boot_id: str
    segment_ns: int


class ClockSyncRow(TypedDict):
    """The offset of the wall clock, from a time on."""

    since_ns: int
    wall_offset_ns: int


class SegmentRow(SegmentFields):
    """A row of `Segments`."""

    number: int
    run: int
    since_ns: int
    until_ns: int
    eras: list[ClockSyncRow]
    ended: bool
    events: list[str]  # those that `Profile` can be asked for, but for data events and `wall`


class LifetimeRow(SegmentFields, MappingFields):
    """A row of `Lifetimes`: a mapping, and when it began and ended within one segment."""

    pid: int
    comm: str | None
    since_ns: int
    until_ns: int
    since_wall_ns: int
    until_wall_ns: int
    begun: bool
    ended: bool
    exact: bool
    begun_by: list[FrameRow] | None
    ended_by: list[FrameRow] | None


class ThreadRow(TypedDict):
    """A thread of a profile, under one name and for one event."""

    event: str
    pid: int
    tid: int
    comm: str | None
    process: str | None
    cmdline: str | None
    program: str | None
    cgroup: str | None
    unit: str | None
    container_id: str | None
    state: str | None
    timed: bool  # each of its samples is a wait that lasted for its period


class ModuleRow(TypedDict):
    """The mapping of a binary that a frame of a profile lies in."""

    start: str
    end: str
    offset: int
    build_id: str | None


class CodeRow(TypedDict):
    """A frame of a profile."""

    symbol: str | None
    path: str | None
    kind: str
    label: NotRequired[str]
    inlined: NotRequired[bool]
    places: NotRequired[list[PlaceRow]]
    address: NotRequired[str]
    module: NotRequired[ModuleRow]


class JitFunctionRow(TypedDict):
    """A sampled JIT function, and a time throughout which it was at these addresses."""

    pid: int
    symbol: str
    start: str
    end: str
    since_ns: int
    until_ns: int


class SliceRow(SegmentFields):
    """A row of `Profile`. The packed fields are base64 if they came through a socket."""

    since_ns: int
    until_ns: int
    eras: list[ClockSyncRow]
    seconds_per_period: dict[str, float]  # by event, of those whose periods are time
    done: float
    threads: list[ThreadRow]
    frames: list[CodeRow]
    functions: list[JitFunctionRow]
    nodes: bytes | str
    totals: bytes | str
    samples: bytes | str


class RectanglesRow(SegmentFields):
    """A row of `Rectangles`. The records are base64 if they came through a socket."""

    eras: list[ClockSyncRow]
    comms: list[str | None]
    backings: list[BackingFields]
    records: bytes | str


class SeriesRow(TypedDict):
    """Whose a share of the load is."""

    event: str
    measure: str  # seconds, bytes or count
    program: str | None
    unit: str | None
    container_id: str | None


class MarkRow(TypedDict):
    """A crash, or a stretch of time in which something was lost."""

    kind: str  # crash or loss
    since_wall_ns: int
    until_wall_ns: int
    text: str
    pid: int | None


class LoadRow(TypedDict):
    """A row of `Load`. The cells are base64 if they came through a socket."""

    done: float
    series: list[SeriesRow]
    cells: bytes | str
    marks: list[MarkRow]


class ReplayedRow(MappingRow):
    """A row of `replay`."""

    pid: int


class JournalRow(TypedDict):
    """A row of `replay --events`. The fields are those of the event's class in model/events.py."""

    time_ns: int
    pid: int | None
    event: str
    fields: dict[str, object]


class Method(str, Generic[Row]):
    """The name of a socket method, with the type of its rows."""


PS = Method[ProcessRow]("Ps")
MAPS = Method[MappingRow]("Maps")
RESOLVE = Method[ResolutionRow]("Resolve")
HISTORY = Method[HistoryRow]("History")
LEAKS = Method[LeakRow]("Leaks")
GROWTH = Method[GrowthRow]("Growth")
CRASHES = Method[CrashRow]("Crashes")
WAITS = Method[WaitRow]("Waits")
SAMPLES = Method[SampleRow]("Samples")
REPORT = Method[ReportRow]("Report")
ANNOTATE = Method[AnnotationRow]("Annotate")
LOAD = Method[LoadRow]("Load")
OBJECTS = Method[ObjectRow]("Objects")
SHARED = Method[SharedRow]("Shared")
PAGES = Method[PageRow]("Pages")
LIFETIMES = Method[LifetimeRow]("Lifetimes")
RECTANGLES = Method[RectanglesRow]("Rectangles")
PROFILE = Method[SliceRow]("Profile")
SEGMENTS = Method[SegmentRow]("Segments")
