"""Two recorders that start together, and want one path for their sockets."""

import pytest

from perfmapd import locations
from perfmapd.errors import PerfmapdError
from perfmapd.service.listener import Listener


def test_the_second_to_publish_moves_to_its_spare_path(tmp_path):
    wanted = tmp_path / "wanted"
    listeners = [Listener(wanted, spare=tmp_path / name) for name in ("first", "second")]
    for listener in listeners:
        listener.publish()
    assert sorted(path.name for path in tmp_path.iterdir()) == ["second", "wanted"]
    for listener in listeners:
        with listener.socket, locations.connect(listener.path):
            listener.socket.accept()[0].close()


def test_the_second_to_publish_is_refused_if_it_has_no_spare_path(tmp_path):
    first, second = Listener(tmp_path / "wanted"), Listener(tmp_path / "wanted")
    with first.socket, second.socket:
        first.publish()
        with pytest.raises(PerfmapdError, match="another program is listening"):
            second.publish()
