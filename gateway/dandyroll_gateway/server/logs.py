"""The log: one JSON object a line, on standard error."""

import logging
import traceback
from datetime import UTC, datetime

import msgspec


class _JsonFormatter(logging.Formatter):
    """An exception's message, and the arguments of a library's, can quote a request. Both are left out."""

    def format(self, record: logging.LogRecord) -> str:
        ours = record.name.startswith("dandyroll")
        line = {
            "time": datetime.fromtimestamp(record.created, UTC).isoformat(timespec="milliseconds"),
            "level": record.levelname.lower(),
            "message": record.getMessage() if ours else str(record.msg).partition("\n")[0],
            "logger": record.name,
            "pid": record.process,
            **getattr(record, "fields", {}),
        }
        if record.exc_info and record.exc_info[0]:
            frames = traceback.extract_tb(record.exc_info[2])
            line["exception"] = record.exc_info[0].__name__
            line["traceback"] = [f"{frame.filename}:{frame.lineno} in {frame.name}" for frame in frames]
        return msgspec.json.encode(line).decode()


def configure_logs(level: str) -> None:
    handler = logging.StreamHandler()
    handler.setFormatter(_JsonFormatter())
    logging.basicConfig(level=logging.WARNING, handlers=[handler], force=True)
    logging.getLogger("dandyroll_gateway").setLevel(level.upper())
    logging.captureWarnings(True)
