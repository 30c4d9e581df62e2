"""The supervisor holds the listening socket, replaces workers that end, and answers scrapes for all of them."""

import gc
import logging
import multiprocessing
import os
import signal
import socket
import threading
from collections.abc import Iterable
from contextlib import suppress
from multiprocessing.connection import Connection, wait

import prometheus_client
from prometheus_client import Metric
from prometheus_client.registry import Collector

from dandyroll_engine import ExplainedError
from dandyroll_gateway.ledger.maintenance.maintainer import maintenance
from dandyroll_gateway.ledger.storage.connection import redis_url
from dandyroll_gateway.server.logs import configure_logs
from dandyroll_policies.config import Config, load_config
from dandyroll_policies.files import ConfigError
from dandyroll_policies.settings import Address

log = logging.getLogger(__name__)


class Supervisor(Collector):
    """The main process of `dandyroll serve`. It also maintains the ledger, and runs any embedded Redis."""

    def __init__(self, config: Config, log_level: str) -> None:
        self._config, self._log_level = config, log_level
        self._workers: list[_Worker] = []
        self._departed: list[Metric] = []
        """What workers that have ended had counted."""
        self._lock = threading.Lock()  # scrapes are answered in other threads
        self._stopping = False

    def run(self, address: Address, count: int) -> None:
        """Serve with `count` workers until SIGTERM or SIGINT, and then let them drain."""
        config, state = self._config, self._config.state_folder
        configure_logs(self._log_level)
        for number in (signal.SIGTERM, signal.SIGINT):
            signal.signal(number, self._stop)
        signal.signal(signal.SIGHUP, signal.SIG_IGN)  # workers reload by themselves
        os.environ.setdefault("OPENBLAS_NUM_THREADS", "1")
        with suppress(OSError):
            state.mkdir(mode=0o700, parents=True, exist_ok=True)
        if not os.access(state, os.W_OK):
            raise ExplainedError(f"{state}: cannot be written; set `state` in dandyroll.yaml to a folder that can")
        with _listen(address) as listener, redis_url(config.folder, config.settings) as url, maintenance(config, url):
            if config.settings.metrics_listen:
                self._serve_metrics(config.settings.metrics_listen)
            log.info("listening", extra={"fields": {"url": Address(*listener.getsockname()[:2]).url, "workers": count}})
            try:
                self._workers = [_Worker(config, url, listener, self._log_level) for _ in range(count)]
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
                worker.receive()
                if worker.process.is_alive() or self._stopping:
                    continue
                if worker.metrics is None and (worker.process.exitcode or 0) > 0:
                    raise ExplainedError("a worker could not start; the log above has the cause")
                log.warning("replacing a worker", extra={"fields": {"exit_code": worker.process.exitcode}})
                counted = [family for family in worker.metrics or () if family.type != "gauge"]
                self._departed = _merged(self._departed + counted)
                with suppress(ConfigError):  # as the other workers do, keep the last good one
                    self._config = load_config(self._config.folder)
                self._workers[index] = _Worker(self._config, url, listener, self._log_level)

    def _drain(self) -> None:
        for worker in self._workers:
            worker.process.terminate()
        while alive := [worker for worker in self._workers if worker.process.is_alive()]:
            wait([worker.process.sentinel for worker in alive], timeout=0.02)
            with self._lock:
                for worker in self._workers:
                    worker.receive()  # or its last report could fill the pipe, and hold it up

    def _serve_metrics(self, address: Address) -> None:
        (registry := prometheus_client.CollectorRegistry()).register(self)
        try:
            prometheus_client.start_http_server(address.port, address.host, registry)
        except OSError as error:
            raise ExplainedError(f"metrics_listen: cannot listen on {address.url}: {error.strerror}") from None

    def collect(self) -> Iterable[Metric]:
        """Ask each worker for its metrics. One that does not answer in time counts as it last reported."""
        with self._lock:
            serving = [worker for worker in self._workers if worker.metrics is not None]
            for worker in serving:
                worker.receive()
                with suppress(OSError):
                    worker.pipe.send(None)
            for worker in serving:
                worker.receive(timeout=2)
            return _merged([*self._departed, *(family for worker in serving for family in worker.metrics or ())])


class _Worker:
    """A worker's process, and the pipe over which it reports its metrics."""

    def __init__(self, config: Config, url: str, listener: socket.socket, log_level: str) -> None:
        self.pipe, other_end = multiprocessing.Pipe()
        arguments = config, url, listener, other_end, log_level
        self.process = multiprocessing.get_context("spawn").Process(target=_run_worker, args=arguments)
        self.process.start()
        other_end.close()
        self.metrics: list[Metric] | None = None
        """Its latest report. It sends the first when it begins to serve."""

    def receive(self, timeout: float = 0) -> None:
        with suppress(EOFError, OSError):
            while self.pipe.poll(timeout):
                self.metrics, timeout = self.pipe.recv(), 0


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


def _listen(address: Address) -> socket.socket:
    try:
        family = socket.AF_INET6 if ":" in address.host else socket.AF_INET
        return socket.create_server(address, family=family, backlog=4096)
    except OSError as error:
        raise ExplainedError(f"cannot listen on {address.url}: {os.strerror(error.errno or 0)}") from None


def _merged(reported: Iterable[Metric]) -> list[Metric]:
    """Add up the workers' metrics. Most gauges describe something that the workers share, so their maximum stands."""
    families: dict[str, Metric] = {}
    values: dict[tuple[str, str, tuple[tuple[str, str], ...]], float] = {}
    for family in reported:
        families.setdefault(family.name, Metric(family.name, family.documentation, family.type))
        summed = family.type != "gauge" or family.name == "dandyroll_backend_in_flight"
        for sample in family.samples:
            key = family.name, sample.name, tuple(sample.labels.items())
            values[key] = values.get(key, 0) + sample.value if summed else max(values.get(key, 0), sample.value)
    for (family_name, name, labels), value in values.items():
        families[family_name].add_sample(name, dict(labels), value)
    return list(families.values())
