"""The overwrite watch, on a real file."""

import os
import threading

from perfmapd.kernel.files.remote_files import Files
from perfmapd.open_file import OpenFile
from perfmapd.recorder.binaries.images import ImageBook
from perfmapd.recorder.binaries.overwrites import OverwriteWatch
from perfmapd.workers.supervisor import Supervisor
from stored import mmap


def test_a_familiar_file_that_is_captured_again_does_not_stay_familiar_when_written(tmp_path):
    """A chmod makes a new image. The drain must not go on holding the file's mappings back."""
    (path := tmp_path / "app").write_bytes(b"old")
    images, is_touched = ImageBook(), threading.Event()
    watch = OverwriteWatch(Supervisor(), Files(), images, lambda: None, is_touched.set)
    watch.start()
    with OpenFile(os.open(path, os.O_RDONLY)) as file:
        watch.add(file, first := images.add("key", 1, 2), mmap(1, os.getpid(), 1, 2))
        assert watch.mark_familiar(first)
        watch.add(file, images.add("key", 3, 4), mmap(3, os.getpid(), 1, 2))
    path.write_bytes(b"new")
    watch.catch_up()
    assert is_touched.is_set()
