import os
import sys
from pathlib import Path
from typing import NamedTuple

import pytest

from harness import output, require, require_program, require_root, wait_until


class StallingMount(NamedTuple):
    point: Path
    folder: Path  # that it mirrors
    gate: Path

    def hang(self):
        self.gate.touch()

    def resume(self):
        self.gate.unlink(missing_ok=True)


@pytest.fixture
def stalling_mount(spawn, tmp_path):
    require_root()
    require_program("fusermount3")
    require(os.path.exists("/dev/fuse"), "needs FUSE")
    mount = StallingMount(*(tmp_path / name for name in ("mount", "mirrored", "gate")))
    mount.point.mkdir()
    mount.folder.mkdir()
    server = Path(__file__).with_name("stalling_fs.py")
    process = spawn(sys.executable, server, mount.folder, mount.point, mount.gate)
    wait_until(lambda: os.path.ismount(mount.point) or process.poll() is not None)
    yield mount
    mount.resume()
    output("umount", "--lazy", mount.point)
