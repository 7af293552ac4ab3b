"""Debian's JVMs, under this kernel's verifier and on this machine."""

import pytest

from harness import PIPES, SLOWNESS, Run, output, patched
from hotspot import USUAL_SCENES, assert_whole, play_scenes
from vm.guest import PROGRAMS, ask, status_of

NEWER = "/opt/debian-13"


@pytest.fixture(scope="module")
def machine(public):
    """A recorder of the whole machine, whose limits on the JVM worker allow for emulation."""
    patient = patched(
        "replace('runtimes.java.reader._SHARE', 1.0)",
        f"replace('runtimes.java.reader._TIMEOUT_SECONDS', {5 * SLOWNESS})",
    )
    yield (run := Run(public / "java", (), patient).begun())
    run.stop()


@pytest.fixture(scope="module")
def newer_root():
    for folder in ("proc", "sys", "dev", "srv", "tmp"):
        output("mkdir", "-p", f"{NEWER}/{folder}")
        output("mount", "--rbind", f"/{folder}", f"{NEWER}/{folder}")
    return NEWER


@pytest.mark.parametrize("version", [17, 21, 25])
def test_each_scene_has_its_whole_stack(machine, newer_root, spawn, version):
    root = "/" if version == 17 else newer_root
    home = output("chroot", root, "sh", "-c", f"echo /usr/lib/jvm/java-{version}-*").strip()
    # On two of QEMU's x86 CPUs, a JVM crashes when one runs an instruction that the other patches.
    java = "taskset", "-c", 0, "chroot", root, f"{home}/bin/java", "-cp", PROGRAMS / "classes"
    # The first scene is played twice, since the recorder's first answers take seconds here.
    process = spawn(*java, "Scenes", 4, "wait", USUAL_SCENES[0], *USUAL_SCENES, "wait", **PIPES)
    _, *truths = play_scenes(process, machine)
    samples = ask(machine.socket, "samples", pids=[process.pid], lines=True)
    status = status_of(machine.socket)
    print({key: status[key] for key in ("java_stacks", "lost_java_stacks")}, machine.log)
    assert_whole(samples, truths, least=20, share=0.85)
    assert status["java_stacks"] > 500
