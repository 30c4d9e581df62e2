"""A real OTLP receiver on loopback: the Rotel collector, which prints what it decodes."""

import re
import socket
import sysconfig
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from tempfile import TemporaryDirectory

from dandyroll_harness.processes import free_port, running, wait_until
from dandyroll_harness.tools import tool

_TYPES = {"Str": str, "Int": int, "Double": float, "Bool": "true".__eq__}


@dataclass
class Receiver:
    env: dict
    """For the process that exports."""
    log: Path

    def text(self):
        return self.log.read_text()

    def spans(self):
        """For each, its attributes, and fields such as `Name` and `Trace ID`."""
        return [_fields(block) for block in _blocks(self.text(), "Span")]

    def points(self, name):
        """A metric's data points, oldest first: attributes, and fields such as `Value` and `Count`."""
        metrics = (block for block in _blocks(self.text(), "Metric") if f"-> Name: {name}\n" in block)
        return [_fields(point) for block in metrics for point in re.split(r"DataPoints #\d+", block)[1:]]


def _blocks(text, kind):
    return re.findall(rf"^{kind} #\d+\n(.*?)(?=^(?:{kind} #|Resource|Scope)|\Z)", text, re.MULTILINE | re.DOTALL)


def _fields(block):
    return {name: _value(text) for name, text in re.findall(r"^ *(?:-> )?([\w. ]+?) *: (.*)$", block, re.MULTILINE)}


def _value(text):
    if text.startswith("Slice("):
        return [_value(item) for item in text[6:-1].split(", ")]
    typed = re.fullmatch(r"(Str|Int|Double|Bool)\((.*)\)", text)
    return _TYPES[typed[1]](typed[2]) if typed else text


@contextmanager
def otlp_receiver(protocol="http/protobuf"):
    """What is exported arrives within a few tenths of a second. Read it before leaving the block."""
    ports = {"http/protobuf": free_port(), "grpc": free_port()}
    command = [tool("rotel-agent"), "start", "--exporter=blackhole", "--debug-log-verbosity=detailed"]
    command += ["--debug-log=traces", "--debug-log=metrics", "--debug-log=logs"]
    command += [f"--otlp-{name[:4]}-endpoint=127.0.0.1:{port}" for name, port in ports.items()]
    env = {
        "OTEL_EXPORTER_OTLP_ENDPOINT": f"http://127.0.0.1:{ports[protocol]}",
        "OTEL_EXPORTER_OTLP_PROTOCOL": protocol,
        "OTEL_BSP_SCHEDULE_DELAY": "100",
        "OTEL_METRIC_EXPORT_INTERVAL": "500",
    }
    with TemporaryDirectory() as folder:
        receiver = Receiver(env, Path(folder) / "received.log")

        def listens():
            assert process.poll() is None, receiver.text()
            with socket.socket() as probe:
                return probe.connect_ex(("127.0.0.1", ports[protocol])) == 0

        # It links to libpython.
        with running(command, receiver.log, {"LD_LIBRARY_PATH": sysconfig.get_config_var("LIBDIR")}) as process:
            wait_until(listens)
            yield receiver
