"""The settings that a reload can change while recording goes on."""

from collections.abc import Callable
from dataclasses import fields, replace
from typing import TYPE_CHECKING

import structlog

from perfmapd.config import Config
from perfmapd.errors import PerfmapdError
from perfmapd.recorder.recorder import Recorder
from perfmapd.service.peers import group_id
from perfmapd.service.server import Server
from perfmapd.service.systemd import Manager

if TYPE_CHECKING:
    from perfmapd.service.metrics import MetricsServer

_RELOADABLE = ("max_size", "max_age", "binary_quota", "access_group", "metrics")

log = structlog.get_logger()


def _bind(address: tuple[str, int] | None) -> "MetricsServer | None":
    if not address:
        return None
    from perfmapd.service.metrics import MetricsServer  # megabytes that most runs do without

    return MetricsServer(address)


class Settings:
    """It is made early, since a group may not exist and a port may be taken."""

    def __init__(self, config: Config, load: Callable[[], Config], manager: Manager) -> None:
        self.access_group = group_id(config.access_group)
        self._config, self._load, self._manager = config, load, manager
        self._metrics = _bind(config.metrics)

    def start(self, recorder: Recorder, server: Server) -> None:
        self._recorder, self._server = recorder, server
        if self._metrics:
            self._metrics.start(recorder)

    def reload(self) -> None:
        self._manager.reloading()
        try:
            self._apply(self._load())
        except (PerfmapdError, OSError) as error:
            log.error("the settings stay as they were: " + str(error).replace("\n", " "))
        self._manager.ready()

    def _apply(self, new: Config) -> None:
        old = self._config
        changed = [f.name for f in fields(Config) if getattr(new, f.name) != getattr(old, f.name)]
        access_group = group_id(new.access_group)
        if "metrics" in changed:
            metrics, self._metrics = self._metrics, _bind(new.metrics)
            if metrics:
                metrics.close()
            if self._metrics:
                self._metrics.start(self._recorder)
        self._server.access_group = access_group
        self._recorder.set_limits(new)
        self._config = replace(old, **{key: getattr(new, key) for key in _RELOADABLE})
        applied = [key for key in changed if key in _RELOADABLE]
        log.info("the settings were reloaded", changed=", ".join(applied) or "nothing")
        if waiting := [key for key in changed if key not in _RELOADABLE]:
            log.warning(f"restart perfmapd for the change to {', '.join(waiting)} to take effect")
