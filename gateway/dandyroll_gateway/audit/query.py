"""What was asked for, as typed on the command line or in a URL."""

import math
import re
import time
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from datetime import UTC, date, datetime
from typing import Any, NamedTuple

from dandyroll_gateway.ledger.causes import OUTCOMES
from dandyroll_gateway.ledger.record import ENTROPIES, STATUSES, field_of, request_id_in
from dandyroll_gateway.ledger.selection import EVERYTHING, Selection
from dandyroll_policies.decision import WARNING_LABELS
from dandyroll_policies.files import parse_duration

Parameters = Mapping[str, Sequence[str]]
"""Each with all the values that it was given."""

MOST_LISTED = 1000

_LAST_DAY = datetime(9999, 12, 31, tzinfo=UTC).timestamp()


class QueryError(ValueError):
    def __init__(self, parameter: str, problem: str) -> None:
        super().__init__(parameter, problem)
        self.parameter, self.problem = parameter, problem

    def __str__(self) -> str:
        return self.problem


def _one_of(names: Sequence[str]) -> Callable[[str], str]:
    spellings = {name.replace("-", "_"): name for name in names}

    def parse(text: str) -> str:
        if name := spellings.get(text.strip().lower().replace("-", "_")):
            return name
        raise ValueError(f"expected one of {', '.join(names)}")

    return parse


def _matching(pattern: str, expected: str, convert: Callable[[str], Any]) -> Callable[[str], Any]:
    def parse(text: str) -> Any:
        if not re.fullmatch(pattern, text := text.strip().lower(), re.ASCII):
            raise ValueError(f"expected {expected}")
        return convert(text)

    return parse


def _rate(text: str) -> float:
    with suppress(ValueError):
        if 0 < float(text) < 1:
            return float(text)
    raise ValueError("expected a false-positive rate between 0 and 1, such as 0.01")


def _name(text: str) -> str:
    return text.encode().decode()


_count = _matching(r"\d{1,9}", "a whole number", int)

_FILTERS: dict[str, tuple[str, Callable[[str], Any]]] = {
    "tenant": ("tenants", _name),
    "model": ("models", _name),
    "key": ("keys", _name),
    "workload": ("workloads", _name),
    "backend": ("backends", _name),
    "caller": ("callers", _name),
    "pseudonym": ("pseudonyms", _matching("[0-9a-f]{16}", "sixteen hex digits", str)),
    "status": ("statuses", _one_of(STATUSES)),
    "cause": ("causes", _one_of(OUTCOMES)),
    "warning": ("warnings", _one_of(WARNING_LABELS)),
    "entropy": ("entropies", _one_of(ENTROPIES)),
    "complete": ("complete", _matching("true|false", "true or false", "true".__eq__)),
    "min_tokens": ("min_tokens", _count),
    "max_tokens": ("max_tokens", _count),
    "alpha": ("alpha", _rate),
}
"""By parameter: the field of the selection, and how to read a value."""

FILTERS = (*_FILTERS, "user", "since", "until")
PAGING = ("limit", "after", "order")


class Paging(NamedTuple):
    limit: int = 100
    after: bytes | None = None
    newest_first: bool = True


def _parsed(parameters: Parameters, name: str, parse: Callable[[str], Any]) -> tuple[Any, ...]:
    try:
        return tuple(map(parse, parameters.get(name, ())))
    except UnicodeError:
        raise QueryError(name, "it is not UTF-8 text") from None
    except ValueError as error:
        raise QueryError(name, str(error)) from None


def _single(parameters: Parameters, name: str, parse: Callable[[str], Any], default: Any = None) -> Any:
    if len(values := _parsed(parameters, name, parse)) > 1:
        raise QueryError(name, "it takes one value")
    return values[0] if values else default


def parse_filters(
    parameters: Parameters, pseudonym: Callable[[str, str], str | None], tenants: Sequence[str]
) -> Selection:
    """`pseudonym` gives that of a tenant's user. It is tried for the tenants named, or else for these `tenants`."""
    fields: dict[str, Any] = {}
    for name, (field, parse) in _FILTERS.items():
        default = getattr(EVERYTHING, field)
        fields[field] = _parsed(parameters, name, parse) if default == () else _single(parameters, name, parse, default)
    for user in parameters.get("user", ()):
        if not (found := [digits for tenant in fields["tenants"] or tenants if (digits := pseudonym(tenant, user))]):
            raise QueryError("user", "no selected tenant has `pseudonyms: true`")
        fields["pseudonyms"] += tuple(found)
    times = parse_selection((), (), (), (), *(_single(parameters, name, str) for name in ("since", "until")))
    return times._replace(**fields)


def other_filters(selection: Selection) -> dict[str, tuple[str, ...]]:
    """The parameters that make this selection, beyond tenant, model, key, workload and time."""
    values = {
        name: getattr(selection, field) for name, (field, _) in _FILTERS.items() if Selection._fields.index(field) > 5
    }
    return {
        name: value if isinstance(value, tuple) else (str(value).lower(),)
        for name, value in values.items()
        if value != getattr(EVERYTHING, _FILTERS[name][0])
    }


def parse_paging(parameters: Parameters) -> Paging:
    def cursor(text: str) -> bytes:
        request_id, _, choice = text.strip().partition(":")
        if request_id_in(request_id) != request_id or not re.fullmatch(r"[0-9]{1,5}", choice) or int(choice) >= 2**16:
            raise ValueError("expected the `last_id` of the page before")
        return field_of(request_id, int(choice))

    if not 1 <= (limit := _single(parameters, "limit", _count, Paging().limit)) <= MOST_LISTED:
        raise QueryError("limit", f"expected 1 to {MOST_LISTED}")
    return Paging(
        limit, _single(parameters, "after", cursor), _single(parameters, "order", _one_of(("asc", "desc"))) != "asc"
    )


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
    """A day, month or year as `until` counts whole, so that the same in both places selects just that."""
    text, is_end = text.strip().upper(), parameter == "until"
    with suppress(ValueError):
        return max(0, time.time() - parse_duration(text))
    try:
        if calendar := re.fullmatch(r"(\d{4})(?:[-/](0?[1-9]|1[0-2]))?", text):
            year, month = int(calendar[1]), int(calendar[2] or 1)
            later = is_end * (1 if calendar[2] else 12)
            moment = datetime(year + (month + later - 1) // 12, (month + later - 1) % 12 + 1, 1)
        else:
            moment = datetime.fromisoformat(text := text.replace("/", "-"))
    except ValueError:
        expected = (
            "expected an age (90m, 24h, 7d), or an ISO date or time (2027-01, 2027-01-31, 2027-01-31T14:00+01:00)"
        )
        raise QueryError(parameter, expected) from None
    seconds = moment.replace(tzinfo=moment.tzinfo or UTC).timestamp()
    if is_end:
        with suppress(ValueError):
            date.fromisoformat(text)
            seconds += 86_400
    return min(max(0, seconds), _LAST_DAY)
