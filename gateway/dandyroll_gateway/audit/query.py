"""What was asked for, as typed on the command line or in a URL."""

import math
import time
from collections.abc import Sequence
from contextlib import suppress
from datetime import UTC, date, datetime

from dandyroll_gateway.ledger.reader import Selection
from dandyroll_policies.fields import parse_duration

_LAST_DAY = datetime(9999, 12, 31, tzinfo=UTC).timestamp()


class QueryError(ValueError):
    def __init__(self, parameter: str, problem: str) -> None:
        super().__init__(problem)
        self.parameter = parameter


def parse_selection(
    tenants: Sequence[str],
    models: Sequence[str],
    keys: Sequence[str],
    workloads: Sequence[str],
    since: str | None,
    until: str | None,
) -> Selection:
    start = 0 if since is None else _moment("since", since)
    end = math.inf if until is None else _moment("until", until)
    if start >= end:
        raise QueryError("until", "the range ends before it begins")
    return Selection(tuple(tenants), tuple(models), tuple(keys), tuple(workloads), start, end)


def _moment(parameter: str, text: str) -> float:
    """A day as `until` counts whole, so that one date in both places selects that day."""
    text = text.strip().upper()
    with suppress(ValueError):
        return max(0, time.time() - parse_duration(text))
    try:
        moment = datetime.fromisoformat(text)
    except ValueError:
        expected = "expected an age (90m, 24h, 7d), or an ISO date or time (2027-01-31, 2027-01-31T14:00+01:00)"
        raise QueryError(parameter, expected) from None
    seconds = moment.replace(tzinfo=moment.tzinfo or UTC).timestamp()
    if parameter == "until":
        with suppress(ValueError):
            date.fromisoformat(text)
            seconds += 86_400
    return min(max(0, seconds), _LAST_DAY)
