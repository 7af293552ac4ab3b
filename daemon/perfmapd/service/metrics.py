"""Prometheus metrics over HTTP, on the loopback interface. It is imported only if they are on."""

import socket
import sys
import time
from collections.abc import Iterator
from contextlib import suppress
from http.server import BaseHTTPRequestHandler
from socketserver import ThreadingTCPServer
from typing import Any

import psutil
from prometheus_client import CollectorRegistry, generate_latest
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, Metric
from prometheus_client.registry import Collector

from perfmapd.errors import PerfmapdError
from perfmapd.service.server import Live
from perfmapd.store.totals import COUNTERS
from perfmapd.times import SECOND
from perfmapd.workers import heartbeat
from perfmapd.workers.loop import LoopWorker
from perfmapd.workers.supervisor import Importance, Supervisor

_MAX_CONNECTIONS = 16
_TIMEOUT_SECONDS = 5
_PAUSE_SECONDS = 0.01  # for each connection, so that a flood cannot keep the recorder busy
_RETRY_SECONDS = 0.1
_NAME = "metrics server"


class _Figures(Collector):
    def __init__(self, live: Live) -> None:
        self._live, self._process = live, psutil.Process()

    def collect(self) -> Iterator[Metric]:
        totals, vitals = self._live.summary().totals, self._live.vitals()
        for name, count in totals.counts().items():
            unit, meaning = COUNTERS[name]
            yield CounterMetricFamily(f"perfmapd_{name}", f"{meaning}, in {unit}", count)
        for name, label, meaning, counts in (
            ("lost", "cause", "Losses, as status counts them", totals.lost),
            ("worker_failures", "worker", "Exceptions, deaths and stalls", totals.worker_failures),
            ("lost_python_stacks", "cause", "That lack Python's frames", totals.lost_python_stacks),
            ("lost_java_stacks", "cause", "That lack Java's frames", totals.lost_java_stacks),
        ):
            family = CounterMetricFamily(f"perfmapd_{name}", meaning, labels=[label])
            for key, count in counts.items():
                family.add_metric([key], count)
            yield family
        cpu_seconds = sum(self._process.cpu_times()[:4])
        yield CounterMetricFamily("perfmapd_cpu_seconds", "Used by it and its helpers", cpu_seconds)
        for name, meaning, value in (
            ("lag_seconds", "How far behind the tracker is", (vitals.lag_ns or 0) / SECOND),
            ("paused", "1 while nothing can be stored", bool(vitals.paused)),
            ("stalled_workers", "Workers that are stalled now", len(vitals.stalled_workers)),
            ("disk_bytes", "The size of the recording", vitals.disk_bytes or 0),
            ("disk_limit_bytes", "max_size", vitals.max_size or 0),
            ("resident_bytes", "The recorder's memory", self._process.memory_info().rss),
            ("open_fds", "The recorder's file descriptors", self._process.num_fds()),
        ):
            yield GaugeMetricFamily(f"perfmapd_{name}", meaning, value)


class _Handler(BaseHTTPRequestHandler):
    server: "MetricsServer"

    def do_GET(self) -> None:
        if self.path.partition("?")[0] not in ("/", "/metrics"):
            self.send_error(404, "Ask for /metrics")
            return
        body = generate_latest(self.server.registry)
        self.send_response(200)
        self.send_header("Content-Type", "text/plain; version=0.0.4; charset=utf-8")
        self.send_header("Content-Length", str(len(body)))
        self.end_headers()
        self.wfile.write(body)

    def log_message(self, *_: Any) -> None:
        pass


class MetricsServer(ThreadingTCPServer):
    """Serves /metrics. Anyone can connect, so the oldest connection makes way for the newest."""

    allow_reuse_address = daemon_threads = True
    request_queue_size = 64

    def __init__(self, supervisor: Supervisor, address: tuple[str, int]) -> None:
        self._supervisor = supervisor
        self._worker = LoopWorker(supervisor, _NAME, Importance.AUXILIARY, self._serve)
        self.address_family = socket.AF_INET6 if ":" in address[0] else socket.AF_INET
        self.registry = CollectorRegistry()
        self._open: list[socket.socket] = []
        self._is_serving = False
        try:
            super().__init__(address, _Handler)
        except OSError as error:
            raise PerfmapdError(
                f"cannot serve metrics on port {address[1]} of {address[0]}: {error.strerror}.\n"
                "Name another port with --metrics."
            ) from None

    def start(self, live: Live) -> None:
        self.registry.register(_Figures(live))
        self._is_serving = True
        self._worker.start()

    def _serve(self) -> None:
        with heartbeat.waiting():
            self.serve_forever(1.0)

    def close(self) -> None:
        if self._is_serving:
            self._worker.stop()
            self.shutdown()
        self.server_close()

    def get_request(self) -> tuple[socket.socket, Any]:
        try:
            return super().get_request()
        except OSError:
            time.sleep(_RETRY_SECONDS)  # for a descriptor to come free, or it would spin
            raise

    def verify_request(self, request: Any, _: Any) -> bool:
        time.sleep(_PAUSE_SECONDS)
        request.settimeout(_TIMEOUT_SECONDS)
        self._open = [*(known for known in self._open if known.fileno() >= 0), request]
        if len(self._open) > _MAX_CONNECTIONS:
            with suppress(OSError):
                self._open.pop(0).shutdown(socket.SHUT_RDWR)
        return True

    def handle_error(self, *_: Any) -> None:
        error = sys.exception()
        # A client that leaves or is slow is no news.
        if isinstance(error, Exception) and not isinstance(error, ConnectionError | TimeoutError):
            self._supervisor.note_failure(_NAME, error)
