"""Real programs are stopped at random moments, and every map is compared with /proc."""

import os
import random
import signal
import sys
import time
from contextlib import suppress

import psutil
import pytest

from harness import PIPES, PROGRAMS, avoidable_losses, require_program, require_root, wait_until
from oracle import Oracle, family

NUMPY = """
import subprocess, numpy
for size in range(300, 1500, 10):
    a = numpy.ones((size, size))
    a.resize((2 * size, size), refcheck=False)
    a[:200] @ a[:200].T
    if size % 200 == 0:
        subprocess.run(["true"])
"""
NODE = """
const { Worker } = require("worker_threads");
const work = `let kept = [];
for (let i = 0; i < 3000; i++) {
    kept.push(Buffer.alloc(1 << 18), new Function("x", "return x + " + i)(i));
    kept.push(new Array(9999).fill(i));
    if (i % 300 == 0) kept = [], new WebAssembly.Memory({ initial: 9 }).grow(9);
}`;
new Worker(work, { eval: true });
require("child_process").execSync("true");
eval(work);
"""
JAVA = """
public class Work {
    public static void main(String[] arguments) throws Exception {
        for (int i = 0; i < 12; i++) {
            Thread thread = new Thread(() -> {
                var kept = new java.util.ArrayList<byte[]>();
                for (int j = 0; j < 500; j++) kept.add(new byte[100000]);
            });
            thread.start();
            new ProcessBuilder("true").start().waitFor();
            thread.join();
            System.gc();
        }
    }
}
"""
MAKEFILE = f"""
all: $(foreach n,1 2 3,$(foreach name,puppet chaos split busy churn,$(name).$(n)))
%.1 %.2 %.3: {PROGRAMS}/%.c
\tfor n in 1 2 3; do cc -O$$n -w -pthread $< -o $*.$$n; done
"""
COMMANDS = {
    "numpy": (sys.executable, "work.py"),
    "node": ("node", "work.js"),
    "java": ("java", "-XX:-UsePerfData", "Work.java"),  # another JVM may delete that file
    "build": ("make", "-s", "-j4"),
}


def is_still(pid):
    """Tells whether a process has stopped.

    A vfork parent cannot stop, but waits for its child, which can.
    """
    with suppress(psutil.NoSuchProcess, FileNotFoundError, ProcessLookupError):
        for thread in psutil.Process(pid).threads():
            state = psutil.Process(thread.id).status()
            if state not in (psutil.STATUS_STOPPED, psutil.STATUS_ZOMBIE):
                with open(f"/proc/{thread.id}/wchan") as file:
                    if file.read() not in ("kernel_clone", "wait_for_vfork_done"):
                        return False
    return True


def stop_all(root):
    """Returns who was stopped."""
    stopped = set()

    def is_all_still():
        for pid in set(family(root)) - stopped:
            stopped.add(pid)
            with suppress(ProcessLookupError):
                os.kill(pid, signal.SIGSTOP)
        return all(map(is_still, stopped)) and set(family(root)) <= stopped

    wait_until(is_all_still)
    return stopped


@pytest.mark.parametrize("name", COMMANDS)
@pytest.mark.slow
def test_every_map_equals_the_kernels_whenever_it_is_stopped(record, tmp_path, name):
    require_root()
    require_program(COMMANDS[name][0])
    files = {"work.py": NUMPY, "work.js": NODE, "Work.java": JAVA, "Makefile": MAKEFILE}
    for file, text in files.items():
        (tmp_path / file).write_text(text)
    # The shell outlives the program, and keeps the recorder.
    script = 'echo $$; "$@"; echo $? >ended; read line || :'
    run = record("--", "sh", "-c", script, "-", *COMMANDS[name], cwd=tmp_path, **PIPES)
    root, oracle, chance = int(run.process.stdout.readline()), Oracle(run), random.Random(1)
    while not (tmp_path / "ended").exists():
        time.sleep(chance.uniform(0.005, 0.1))
        stopped = stop_all(root)
        try:
            oracle.check(*family(root))
        finally:
            for pid in stopped:
                with suppress(ProcessLookupError):
                    os.kill(pid, signal.SIGCONT)
    run.process.stdin.close()
    status = run.wait().status()
    oracle.check_again()
    assert (tmp_path / "ended").read_text() == "0\n"
    assert len(oracle.moments) > 10
    assert (avoidable_losses(status), status["unexplained_changes"]) == (0, 0)
    print(f"{len(oracle.moments)} maps, {status['map_events']} events")
