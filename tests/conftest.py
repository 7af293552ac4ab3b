import itertools
import json
import os
import re
import shutil
import signal
import subprocess
import sys
import tempfile
from contextlib import suppress
from pathlib import Path

import hypothesis
import pytest

from harness import (
    OBEY,
    PIPES,
    PROGRAMS,
    PUNCTUAL_SEGMENTS,
    READERS,
    ROOT,
    Puppet,
    Run,
    Runtime,
    avoidable_losses,
    output,
    own_cgroup,
    require,
    require_program,
    require_root,
    run,
    wait_until,
)
from hosts import record_host
from touching import Toucher

collect_ignore = ["release", "vm"]  # each has a `run` of its own

hypothesis.settings.register_profile("seeded", derandomize=True, deadline=None, database=None)
hypothesis.settings.load_profile("seeded")


QUICK_BUILD = {"CFLAGS": "-O0 -g0"}  # for tests that are about installing
_UNTIMED_LIVE = (
    "arm64 bad_input command debug_files exports formats history import installed maps "
    "names page parquet probe_forms python_builds python_stacks python_views "
    "java_memory java_stacks java_views real_programs report terminal wait_views weights "
    "annotate load push runs space_page viewer_server"
)
_UNTIMED_FILES = {f"test_{name}" for name in _UNTIMED_LIVE.split()}


def pytest_itemcollected(item):
    needs_prompt_cpu = item.nodeid.startswith("tests/live/") and item.path.parent.name != "workers"
    is_install = item.name.startswith("test_one_command_installs")
    if not needs_prompt_cpu or item.path.stem in _UNTIMED_FILES or is_install:
        item.add_marker("untimed")


@pytest.hookimpl(wrapper=True)
def pytest_runtest_makereport():
    report = yield
    is_excused = "hardware" in report.keywords  # no install can bring a PMU
    if report.skipped and not is_excused and os.environ.get("PERFMAPD_REQUIRE_ALL") == "1":
        report.outcome = "failed"
        report.longrepr = f"PERFMAPD_REQUIRE_ALL is set: {report.longrepr[2]}"
    return report


@pytest.fixture(scope="session")
def public():
    """A folder that every user can read, which pytest's own is not."""
    with tempfile.TemporaryDirectory(prefix="perfmapd-test-") as name:
        os.chmod(name, 0o755)
        yield Path(name)


@pytest.fixture
def open_folder(public):
    """One of the test's own, through which every user can reach a socket."""
    os.chmod(name := tempfile.mkdtemp(dir=public), 0o755)
    return Path(name)


@pytest.fixture(scope="session", autouse=True)
def _own_caches(public):
    """Keeps what Go and Chromium write out of the home folder."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("XDG_CACHE_HOME", str(public / "cache"))
        patch.setenv("XDG_CONFIG_HOME", str(public / "config"))
        yield


@pytest.fixture(autouse=True)
def _own_runs_folder(tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_STATE_HOME", str(tmp_path / "xdg"))


@pytest.fixture(scope="session")
def build(public):
    built = {}

    def build(source, *flags):
        if (source, flags) not in built:
            compiler = {".c": "cc", ".cpp": "c++", ".rs": "rustc"}[Path(source).suffix]
            require_program(compiler)
            usual = [] if compiler == "rustc" else ["-O1", "-fno-omit-frame-pointer", "-pthread"]
            program = Path(tempfile.mkdtemp(dir=public), Path(source).stem)
            program.parent.chmod(0o755)
            output(compiler, *usual, PROGRAMS / source, *flags, "-o", program)
            built[source, flags] = program
        return built[source, flags]

    return build


@pytest.fixture
def spawn():
    """Starts processes that do not outlive the test."""
    started = []

    def spawn(*command, **options):
        started.append(subprocess.Popen(list(map(str, command)), **options))
        return started[-1]

    yield spawn
    for process in started:
        process.kill()
        process.wait()


@pytest.fixture
def record(tmp_path):
    paranoid = Path("/proc/sys/kernel/perf_event_paranoid")
    require(paranoid.exists(), "needs perf events")
    require(os.geteuid() == 0 or int(paranoid.read_text()) <= 2, "needs root")
    runs, numbers = [], itertools.count()

    def record(*arguments, folder=None, **options):
        runs.append(Run(folder or tmp_path / f"run{next(numbers)}", arguments, **options))
        return runs[-1]

    yield record
    for started in runs:
        started.process.terminate()
        try:
            started.process.wait(20)
        finally:
            started.process.kill()


@pytest.fixture(scope="session")
def varied(tmp_path_factory, build):
    """A finished recording, in many segments, of a C program and of JIT code with odd names."""
    require_root()
    folder = tmp_path_factory.mktemp("varied")
    script = f"{build('split.c', '-g')} 0.4; {sys.executable} -S {PROGRAMS}/jit/odd_names.py; true"
    arguments = ("--freq", 1999, "--event", "cpu-clock", "--", "sh", "-c", script)
    recorder = Run(
        folder, arguments, prefix=PUNCTUAL_SEGMENTS, cwd=folder, stdout=subprocess.DEVNULL
    ).wait()
    recorder.samples, recorder.report = recorder.ask("samples"), recorder.ask("report")
    status = recorder.status()
    assert avoidable_losses(status) == 0
    recorder.lost = status["lost"]
    recorder.lost_share = recorder.lost / (len(recorder.samples) + recorder.lost)
    assert recorder.lost_share < 0.01
    return recorder


@pytest.fixture(scope="session")
def host(tmp_path_factory, build):
    return record_host(tmp_path_factory.mktemp("host"), build)


@pytest.fixture(scope="module")
def browser():
    require_program("chromium")
    from playwright.sync_api import sync_playwright

    quiet = "gpu quic background-networking component-update sync"
    flags = ["--no-first-run", *(f"--disable-{feature}" for feature in quiet.split())]
    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=shutil.which("chromium"), args=flags)


@pytest.fixture
def profiler(tmp_path):
    require(READERS.exists(), "needs the Firefox Profiler's command")
    command = "node", READERS / ".bin/profiler-cli"
    options = {"env": os.environ | {"PROFILER_CLI_SESSION_DIR": str(tmp_path)}}
    pids = []

    def load(path):
        # It gives its daemon only half a second to start, and names it if that is too little.
        pids.extend(re.findall(r"as pid (\d+)", run(*command, "load", path, **options).stderr))
        wait_until(lambda: run(*command, "profile", "info", **options).returncode == 0)
        return lambda *question: json.loads(output(*command, *question, "--json", **options))

    yield load
    if run(*command, "stop", **options).returncode:
        for pid in pids:
            with suppress(ProcessLookupError):
                os.kill(int(pid), signal.SIGTERM)


@pytest.fixture
def perf(tmp_path, monkeypatch):
    require_root()
    require_program("perf")
    monkeypatch.setenv("HOME", str(tmp_path))  # where its cache of binaries is
    monkeypatch.chdir(tmp_path)

    def perf(*arguments):
        # Its thread for BPF events makes each run a second longer.
        command = "perf", "record", "-q", "--no-bpf-event", "-e", "cpu-clock", "-F", 1999
        return output(*command, "-o", "perf.data", *arguments, text=False)

    return perf


@pytest.fixture
def puppet(build, spawn):
    return Puppet(spawn(build("puppet.c"), **PIPES))


@pytest.fixture
def toucher(build, spawn):
    require_root()
    return lambda: Toucher(spawn(build("toucher.c", "-rdynamic"), **PIPES))


@pytest.fixture
def data_run(record, build):
    """Starts a recorder with --data, and a toucher as its command."""
    require_root()

    def data_run(*arguments, flags=(), **options):
        program = build("toucher.c", "-rdynamic", *flags)
        run = record("--data", *arguments, "--", program, **PIPES, **options).begun()
        return run, Toucher(run.process)

    return data_run


@pytest.fixture
def mounted(tmp_path):
    points = []

    def mounted(kind, *options, source="none"):
        (point := tmp_path / f"{kind}{len(points)}").mkdir()
        require(run("mount", "-t", kind, *options, source, point).returncode == 0, f"needs {kind}")
        points.append(point)
        return point

    yield mounted
    for point in filter(os.path.ismount, points):
        output("umount", "--lazy", point)


@pytest.fixture
def runtime(spawn, tmp_path):
    require_root()
    yield (runtime := Runtime(spawn(*OBEY, cwd=tmp_path, **PIPES)))
    if runtime.map.is_dir():
        runtime.map.rmdir()
    runtime.map.unlink(missing_ok=True)


@pytest.fixture
def cgroup():
    with own_cgroup(f"perfmapd-test-{os.getpid()}") as path:
        (path / "inner").mkdir()
        yield path


@pytest.fixture(params=["attached", "launched"])
def watched(request, record, build, spawn):
    """A recorder with the probe, and its puppet."""
    require_root()
    if request.param == "launched":
        run = record("--unmap-source", "bcc", "--", build("puppet.c"), **PIPES)
        return run, Puppet(run.process)
    puppet = Puppet(spawn(build("puppet.c"), **PIPES))
    return record("--unmap-source", "bcc", "--pid", puppet.pid).begun(), puppet


@pytest.fixture(scope="session")
def install(public):
    """Installs a requirement in a fresh virtualenv outside the checkout, and returns its bin."""

    def install(name, requirement):
        require(Path("/usr/bin/python3").exists(), "needs the system's Python")
        output("/usr/bin/python3", "-m", "venv", public / name, umask=0o022)
        # Compiling all of numpy and pyarrow would take as long again.
        pip = public / name / "bin/pip", "install", "--no-compile"
        output(*pip, requirement, umask=0o022, timeout=280, env=os.environ | QUICK_BUILD)
        ours = (public / name).glob("lib/*/site-packages/perfmapd")
        output(public / name / "bin/python", "-m", "compileall", *ours, umask=0o022)
        return public / name / "bin"

    return install


@pytest.fixture(scope="session")
def wheel_bin(public, install):
    """The commands of a wheel, built by way of a source distribution."""
    source = shutil.copytree(
        ROOT, public / "source", ignore=shutil.ignore_patterns(".*", "build", "*.egg-info")
    )
    output(
        sys.executable,
        "-m",
        "build",
        "--outdir",
        public / "dist",
        source,
        timeout=280,
        env=os.environ | QUICK_BUILD,
    )
    return install("wheel", next((public / "dist").glob("*.whl")))
