"""However CPython is built, and wherever it is mapped from."""

import json
import os
import shutil

import pytest

import arm64
from cpython import SYSTEM, VERSIONS, assert_whole, cpython, held, record_scenes
from harness import PROGRAMS, ROOT, output, perfmapctl, require_root
from perfmapd.runtimes.python.builds import layouts


def setting(python, name):
    return output(python, "-c", f"import sysconfig; print(sysconfig.get_config_var({name!r}))")[:-1]


@pytest.mark.parametrize("machine", ["this", "arm64"])
def test_the_layouts_are_those_of_each_versions_headers(machine):
    settings, groups = dict(os.environ), [list(map(cpython, VERSIONS))]
    if machine == "arm64":
        arm64.require_arm64()
        settings["CC"] = " ".join(arm64.COMPILER)
    else:
        groups.append([SYSTEM])  # whose headers for arm64 are in the arm64 root
    for pythons in groups:
        found = json.loads(output(ROOT / "scripts/python-layouts", *pythons, env=settings))
        assert len(found) == len(pythons)
        assert found == {minor: layouts()[int(minor)] for minor in found}
    assert len(layouts()) == len(VERSIONS)


@pytest.mark.parametrize("link", ["shared", "loaded", "static"])
def test_a_python_inside_another_program_is_read(record, tmp_path, link):
    require_root()
    version, folder = setting(SYSTEM, "LDVERSION"), setting(SYSTEM, "LIBPL")
    flags = {
        "shared": ["-no-pie", "-fno-pic", f"-lpython{version}"],
        "loaded": [f'-DLIBRARY="{setting(SYSTEM, "INSTSONAME")}"'],
        # It is stripped, and exports nothing, so it can load no extension module.
        "static": ["-no-pie", "-s", f"{folder}/libpython{version}.a", "-lm", "-lz", "-lexpat"],
    }[link]
    program, source = tmp_path / "embedder", PROGRAMS / "python/embedder.c"
    output("cc", "-O1", f"-I{setting(SYSTEM, 'INCLUDEPY')}", source, *flags, "-o", program)
    settings = os.environ | {"PYTHONHOME": "/usr"}
    run, truths = record_scenes(record, program, 0.3, "callback", "children", env=settings)
    samples = run.ask("samples", "--lines")
    # An interpreter that lies below thousands of mappings takes a few samples to find.
    late = 15 if link == "loaded" else 0
    assert_whole([sample for sample, _ in held(samples, truths)][late:], truths)
    whole = (sample for sample, _ in held(samples, truths) if sample["truncated"] is False)
    assert {sample["stack"][-4]["path"] for sample in whole} == {str(program)}  # its main


def test_a_python_that_is_deleted_while_it_runs_is_still_read_in_its_children(record, tmp_path):
    require_root()
    copy = shutil.copy(SYSTEM, tmp_path)
    python = "sh", "-c", f'(sleep 0.1; rm {copy}) >&- & PYTHONHOME=/usr exec {copy} "$@"', "-"
    run, truths = record_scenes(record, python, 0.3, "generator", "children")
    assert not os.path.exists(copy)
    assert_whole(run.ask("samples", "--lines"), truths)


@pytest.mark.parametrize(
    ("version", "cause", "note"),
    [("3.8", "unknown_version", "3.9 to 3.14"), ("3.14t", "free_threaded", "free-threaded")],
)
def test_a_build_that_is_not_read_is_counted_and_named(record, version, cause, note):
    require_root()
    python = cpython(version)
    run, truths = record_scenes(record, python, 0.2, "generator", flags=("--log-level", "debug"))
    samples = [sample for sample, _ in held(run.ask("samples"), truths)]
    assert {frame["kind"] for s in samples for frame in s["stack"]} <= {"native", "kernel"}
    assert run.status()["lost_python_stacks"][cause] >= len(samples) > 100
    assert note in perfmapctl(*run.where(), "report", "--frames", "python").stderr
    assert "are not read" in run.log
