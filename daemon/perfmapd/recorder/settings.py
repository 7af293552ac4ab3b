"""The settings that a reload can change while recording goes on."""

import logging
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
from perfmapd.workers.supervisor import Supervisor

if TYPE_CHECKING:
    from perfmapd.service.metrics import MetricsServer

_RELOADABLE = ("max_size", "max_age", "binary_quota", "access_group", "metrics", "log_level")

log = structlog.get_logger()


def set_log_level(name: str) -> None:
    level = logging.getLevelNamesMapping()[name.upper()]
    structlog.configure(wrapper_class=structlog.make_filtering_bound_logger(level))


def _bind(supervisor: Supervisor, address: tuple[str, int] | None) -> "MetricsServer | None":
    if not address:
        return None
    from perfmapd.service.metrics import MetricsServer  # megabytes that most runs do without

    return MetricsServer(supervisor, address)


class Settings:
    """Applies a reload. Make it early, since a group may not exist and a port may be taken."""

    def __init__(
        self, supervisor: Supervisor, config: Config, load: Callable[[], Config], manager: Manager
    ) -> None:
        self.access_group = group_id(config.access_group)
        self._config, self._load, self._manager = config, load, manager
        self._supervisor, self._metrics = supervisor, _bind(supervisor, config.metrics)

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
        finally:
            self._manager.ready()

    def _apply(self, new: Config) -> None:
        old = self._config
        changed = [f.name for f in fields(Config) if getattr(new, f.name) != getattr(old, f.name)]
        access_group = group_id(new.access_group)
        if "metrics" in changed:
            metrics, self._metrics = self._metrics, _bind(self._supervisor, new.metrics)
            if metrics:
                metrics.close()
            if self._metrics:
                self._metrics.start(self._recorder)
        self._server.access_group = access_group
        self._recorder.set_limits(new)
        set_log_level(new.log_level)
        self._config = replace(old, **{key: getattr(new, key) for key in _RELOADABLE})
        applied = [key for key in changed if key in _RELOADABLE]
        log.info("the settings were reloaded", changed=", ".join(applied) or "nothing")
        if waiting := [key for key in changed if key not in _RELOADABLE]:
            log.warning(f"restart perfmapd for the change to {', '.join(waiting)} to take effect")
