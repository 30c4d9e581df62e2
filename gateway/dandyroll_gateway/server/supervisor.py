"""Holds the listening sockets, replaces workers that end, and answers scrapes for all of them."""

import gc
import logging
import multiprocessing
import os
import signal
import socket
import threading
import time
from collections.abc import Iterable
from contextlib import suppress
from multiprocessing.connection import Connection, wait
from pathlib import Path

import prometheus_client
from prometheus_client import Metric
from prometheus_client.registry import Collector

from dandyroll_gateway.ledger.connection import redis_url
from dandyroll_gateway.ledger.maintenance import maintenance
from dandyroll_gateway.telemetry import configure_logs, merged
from dandyroll_policies.config import Config, load_config
from dandyroll_policies.files import ConfigError
from dandyroll_policies.settings import Address

log = logging.getLogger(__name__)


class StartError(RuntimeError):
    pass


def _run_worker(config: Config, url: str, listener: socket.socket, pipe: Connection, log_level: str) -> None:
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # a terminal sends it to all of us; the supervisor decides
    gc.set_threshold(20_000, 20, 20)  # imports and requests allocate thousands of objects, and leave few cycles
    configure_logs(log_level)
    try:
        from dandyroll_gateway.server.worker import work  # here, to keep the compiler out of the supervisor

        work(config, url, listener, pipe)
    except Exception:
        log.exception("a worker failed")
        raise SystemExit(1) from None


class _Worker:
    def __init__(self, config: Config, url: str, listener: socket.socket, log_level: str) -> None:
        self.pipe, other_end = multiprocessing.Pipe()
        self.process = multiprocessing.get_context("spawn").Process(
            target=_run_worker, args=(config, url, listener, other_end, log_level)
        )
        self.process.start()
        other_end.close()
        self.metrics: list[Metric] | None = None
        """Its latest report; the first says that it serves."""

    def listen(self, timeout: float = 0) -> None:
        with suppress(EOFError, OSError):
            while self.pipe.poll(timeout):
                self.metrics, timeout = self.pipe.recv(), 0


class Supervisor(Collector):
    def __init__(self, config: Config, log_level: str) -> None:
        self._config, self._log_level = config, log_level
        self._workers: list[_Worker] = []
        self._departed: list[Metric] = []
        """What workers that have ended had counted."""
        self._lock = threading.Lock()
        self._stopping = False

    def run(self, address: Address, count: int) -> None:
        settings = self._config.settings
        for number in (signal.SIGTERM, signal.SIGINT):
            signal.signal(number, self._stop)
        signal.signal(signal.SIGHUP, signal.SIG_IGN)  # workers reload by themselves
        os.environ.setdefault("OPENBLAS_NUM_THREADS", "1")
        _check_writable(self._config.state_folder)
        with (
            _listen(address) as listener,
            redis_url(self._config.folder, settings) as url,
            maintenance(self._config, url),
        ):
            if settings.metrics_listen:
                self._serve_metrics(settings.metrics_listen)
            log.info("listening", extra={"fields": {"url": Address(*listener.getsockname()[:2]).url, "workers": count}})
            try:
                self._workers = [_Worker(self._config, url, listener, self._log_level) for _ in range(count)]
                while not self._stopping:
                    wait([worker.process.sentinel for worker in self._workers], timeout=0.2)
                    self._replace_ended(url, listener)
            finally:
                listener.close()
                self._drain()

    def _stop(self, *_: object) -> None:
        self._stopping = True

    def _replace_ended(self, url: str, listener: socket.socket) -> None:
        with self._lock:
            for index, worker in enumerate(self._workers):
                worker.listen()
                if worker.process.is_alive() or self._stopping:
                    continue
                if worker.metrics is None and (worker.process.exitcode or 0) > 0:
                    raise StartError("a worker could not start; the log above has the cause")
                log.warning("replacing a worker", extra={"fields": {"exit_code": worker.process.exitcode}})
                self._departed = merged([self._departed, worker.metrics or []], gauges=False)
                with suppress(ConfigError):  # as the other workers do, keep the last good one
                    self._config = load_config(self._config.folder)
                self._workers[index] = _Worker(self._config, url, listener, self._log_level)

    def _drain(self) -> None:
        for worker in self._workers:
            worker.process.terminate()
        while any(worker.process.is_alive() for worker in self._workers):
            with self._lock:
                for worker in self._workers:
                    worker.listen()
            time.sleep(0.02)

    def _serve_metrics(self, address: Address) -> None:
        registry = prometheus_client.CollectorRegistry(auto_describe=False)
        registry.register(self)
        try:
            prometheus_client.start_http_server(address.port, address.host, registry)
        except OSError as error:
            raise StartError(f"metrics_listen: cannot listen on {address.url}: {error.strerror}") from None

    def collect(self) -> Iterable[Metric]:
        with self._lock:
            serving = [worker for worker in self._workers if worker.metrics is not None]
            for worker in serving:
                worker.listen()
                with suppress(OSError):
                    worker.pipe.send(None)
            for worker in serving:
                worker.listen(timeout=2)
            return merged([self._departed, *(worker.metrics or [] for worker in serving)], gauges=True)


def _listen(address: Address) -> socket.socket:
    try:
        family = socket.AF_INET6 if ":" in address.host else socket.AF_INET
        return socket.create_server(address, family=family, backlog=4096)
    except OSError as error:
        raise StartError(f"cannot listen on {address.url}: {os.strerror(error.errno or 0)}") from None


def _check_writable(folder: Path) -> None:
    with suppress(OSError):
        folder.mkdir(mode=0o700, parents=True, exist_ok=True)
    if not os.access(folder, os.W_OK):
        raise StartError(f"{folder}: cannot be written; set `state` in dandyroll.yaml to a folder that can")
