"""scripts/find-python, which chooses the Python for the set-up."""

import os
import sys

from harness import ROOT, run


def test_the_set_up_finds_a_python_that_is_new_enough():
    found = run(ROOT / "scripts/find-python", env={"PATH": os.environ["PATH"]})
    assert run(found.stdout.strip(), "-c", "import tomllib, venv").returncode == 0


def test_a_python_that_is_too_old_is_refused_with_the_cure(tmp_path):
    (old := tmp_path / "python").write_text(
        f'#!/bin/sh\nexec {sys.executable} -c "import sys; sys.version_info = 3, 9; $2"\n'
    )
    old.chmod(0o755)
    done = run(ROOT / "scripts/find-python", env=os.environ | {"PYTHON": old})
    assert (done.returncode, done.stdout) == (1, "")
    assert "dnf install python3.11-devel" in done.stderr
