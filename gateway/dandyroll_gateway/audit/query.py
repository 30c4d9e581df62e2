"""Filters and paging, from what was typed on the command line or in a URL, and back again."""

import calendar
import math
import re
import shlex
import time
from collections.abc import Callable, Collection, Mapping, Sequence
from contextlib import suppress
from datetime import UTC, date, datetime
from typing import Any, NamedTuple
from urllib.parse import parse_qsl, urlencode

from dandyroll_gateway.audit.report import ReportFilter, utc
from dandyroll_gateway.ledger.records.causes import OUTCOMES
from dandyroll_gateway.ledger.records.record import ENTROPIES, STATUSES, field_of, request_id_in
from dandyroll_gateway.ledger.records.selection import EVERYTHING, Selection
from dandyroll_gateway.wire.errors import ApiError
from dandyroll_policies.decision import WARNING_LABELS
from dandyroll_policies.files import parse_duration

Parameters = Mapping[str, str | Sequence[str] | None]
"""Each parameter with the value, or all the values, that it was given."""

MOST_LISTED = 1000
HIGHEST_ALPHA = 0.05

_DAY = 86_400
_LAST_DAY = datetime(9999, 12, 31, tzinfo=UTC).timestamp()
_AGE = r"(\d+(?:\.\d+)?) ?(M|(?i:mo|[smhdwy]|(?:sec|second|min|minute|hour|day|week|month|year)s?))(?: ago)?"
_DAY_FORMATS = ("%d %b %Y", "%d %B %Y", "%b %d %Y", "%B %d %Y", "%Y-%m-%d")
_MONTH_FORMATS = ("%Y-%m", "%b %Y", "%B %Y")


class QueryError(ApiError, ValueError):
    """A parameter has a value that cannot be used."""

    def __init__(self, parameter: str, problem: str) -> None:
        super().__init__(400, "invalid_value", f"{parameter}: {problem}.", param=parameter)
        self.parameter, self.problem = parameter, problem


class Paging(NamedTuple):
    limit: int = 100
    after: bytes | None = None
    newest_first: bool = True


def _one_of(names: Sequence[str]) -> Callable[[str], str]:
    spellings = {name.replace("-", "_"): name for name in names}

    def parse(text: str) -> str:
        if name := spellings.get(re.sub("[- ]", "_", text.strip().lower())):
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
    number, percent = text.strip().replace(",", ".").removesuffix("%"), text.strip().endswith("%")
    with suppress(ValueError):
        if 0 < (rate := float(number) / (100 if percent else 1)) <= HIGHEST_ALPHA:
            return rate
    raise ValueError(f"expected a false-positive rate above 0 and at most {HIGHEST_ALPHA}, such as 0.001 or 1%")


def _name(text: str) -> str:
    try:
        return text.encode().decode()
    except UnicodeError:
        raise ValueError("it is not UTF-8 text") from None


_count = _matching(r"\d{1,9}|\d{1,3}(,\d{3}){1,2}", "a whole number", lambda text: int(text.replace(",", "")))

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
    "since": ("since", lambda text: min(max(0, _span(text)[0]), _LAST_DAY)),
    "until": ("until", lambda text: min(max(0, _span(text)[1]), _LAST_DAY)),
}
"""For each parameter, its field of the Selection and the function that reads a value."""

FILTERS = (*_FILTERS, "user")
PAGING = ("limit", "after", "order")


def parse_filters(
    parameters: Parameters, pseudonym: Callable[[str, str], str | None] | None = None, tenants: Collection[str] = ()
) -> Selection:
    """Parse the FILTERS among the parameters. As `until`, a day, month or year is included whole.

    A `user` becomes `pseudonym(tenant, user)` for each tenant that the parameters name, or else for all `tenants`.
    """
    fields: dict[str, Any] = {}
    for name, (field, parse) in _FILTERS.items():
        default = getattr(EVERYTHING, field)
        fields[field] = _values(parameters, name, parse) if default == () else _value(parameters, name, parse, default)
    for user in _values(parameters, "user", str):
        found = [pseudonym(tenant, user) for tenant in fields["tenants"] or tenants] if pseudonym else []
        if not any(found):
            raise QueryError("user", "no selected tenant has `pseudonyms: true`")
        fields["pseudonyms"] += tuple(filter(None, found))
    if fields["since"] >= fields["until"]:
        raise QueryError("until", "the range ends before it begins")
    return Selection(**fields)


def parse_paging(parameters: Parameters) -> Paging:
    def cursor(text: str) -> bytes:
        request_id, _, choice = text.strip().partition(":")
        if request_id_in(request_id) != request_id or not re.fullmatch(r"[0-9]{1,5}", choice) or int(choice) >= 2**16:
            raise ValueError("expected the `last_id` of the page before")
        return field_of(request_id, int(choice))

    if not 1 <= (limit := _value(parameters, "limit", _count, Paging().limit)) <= MOST_LISTED:
        raise QueryError("limit", f"expected 1 to {MOST_LISTED}")
    order = _value(parameters, "order", _one_of(("asc", "desc")))
    return Paging(limit, _value(parameters, "after", cursor), order != "asc")


def _values(parameters: Parameters, name: str, parse: Callable[[str], Any]) -> tuple[Any, ...]:
    given = parameters.get(name)
    try:
        return tuple(map(parse, [given] if isinstance(given, str) else given or ()))
    except ValueError as error:
        raise QueryError(name, str(error)) from None


def _value(parameters: Parameters, name: str, parse: Callable[[str], Any], default: Any = None) -> Any:
    if len(values := _values(parameters, name, parse)) > 1:
        raise QueryError(name, "it takes one value")
    return values[0] if values else default


def _span(text: str) -> tuple[float, float]:
    """Return the start and the end of the time that the text names. They are the same for an age or a time of day."""
    now, text = math.ceil(time.time()), " ".join(text.replace(", ", " ").replace("/", "-").split())
    today, month = now // _DAY * _DAY, _start_of_month(now)
    named = {
        "now": (now, now),
        "today": (today, today + _DAY),
        "yesterday": (today - _DAY, today),
        "this-month": (month, _months_later(month, 1)),
        "last-month": (_months_later(month, -1), month),
    }
    if span := named.get(re.sub("[ _]", "-", text.lower())):
        return span
    with suppress(ValueError, OverflowError):
        if age := re.fullmatch(_AGE, text):
            in_months = age[2] == "M" or age[2].lower().startswith("mo")
            moment = _months_later(now, -int(age[1])) if in_months else now - parse_duration(age[1] + age[2][0])
            return moment, moment
    for formats, months in ((_DAY_FORMATS, 0), (_MONTH_FORMATS, 1), (("%Y",), 12)):
        for pattern in formats:
            with suppress(ValueError):
                start = datetime.strptime(text, pattern).replace(tzinfo=UTC).timestamp()
                return start, _months_later(start, months) if months else start + _DAY
    with suppress(ValueError):
        exact = datetime.fromisoformat(text.upper().removesuffix(" UTC"))
        start = exact.replace(tzinfo=exact.tzinfo or UTC).timestamp()
        with suppress(ValueError):
            date.fromisoformat(text.upper())
            return start, start + _DAY
        return start, start
    expected = "an age (90m, 24h, 7d, 3mo), yesterday, last-month, a date (2027-01-31, 3 Jan 2027, 2027-01) or a time"
    raise ValueError(f"expected {expected} (2027-01-31T14:00+01:00)")


def _months_later(seconds: float, months: int) -> float:
    """Return the same day and time so many months on, or that time of the month's last day."""
    moment = utc(seconds)
    year, month = divmod(12 * moment.year + moment.month - 1 + months, 12)
    return moment.replace(year, month + 1, min(moment.day, calendar.monthrange(year, month + 1)[1])).timestamp()


def _start_of_month(seconds: float) -> float:
    return utc(seconds // _DAY * _DAY).replace(day=1).timestamp()


def range_before(selection: Selection) -> Selection | None:
    """Move the range back to end where it starts, by whole months or by seconds. None if it has no start."""
    since, until = selection.since, min(selection.until, math.ceil(time.time()))
    if not 0 < since < until:
        return None
    start = since - (until - since)
    if since == _start_of_month(since) and until == _start_of_month(until):
        start = _months_later(since, -round((until - since) / (30.44 * _DAY)))
    return selection._replace(since=start, until=since) if start > 0 else None


def name_of_range(selection: Selection) -> str | None:
    """Name the range for a file, such as 2027-01 for just that month. None if the range is open."""
    since, until = selection.since, selection.until
    if not since or until == math.inf:
        return None
    if since == _start_of_month(since) and until == _months_later(since, 1):
        return f"{utc(since):%Y-%m}"
    return f"{utc(since):%Y%m%dT%H%M}-{utc(until):%Y%m%dT%H%M}"


def scope_of(selection: Selection) -> ReportFilter:
    """Return the selection as a report states it."""
    others = {}
    for name, (field, _) in _FILTERS.items():
        if field in selection.filters and field not in ReportFilter.__struct_fields__:
            value = getattr(selection, field)
            others[name] = value if isinstance(value, tuple) else (str(value).lower(),)
    since, until = (utc(moment) if 0 < moment < math.inf else None for moment in (selection.since, selection.until))
    return ReportFilter(selection.tenants, selection.models, selection.keys, selection.workloads, since, until, others)


def filter_for(scope: ReportFilter, **narrower: Any) -> str:
    """Return the query of `/v1/records` for a report's records, narrowed by these parameters."""
    parameters = {}
    for name, value in (scope.names | {"since": scope.since, "until": scope.until} | narrower).items():
        own = scope.names.get(name) if name in narrower else None
        if isinstance(value, datetime):
            value = value.isoformat(timespec="milliseconds").replace("+00:00", "Z")
        elif own and name == "min_tokens":
            value = max(narrower[name], int(own[0]))
        elif own and isinstance(value, list | tuple):
            value = [one for one in value if one in own] or value
        parameters[name] = () if value is None else value
    return urlencode(parameters, doseq=True, safe=":/")


def as_options(query: str) -> str:
    """Return a query as options of `dandyroll audit --records`, quoted for a shell."""
    pairs = parse_qsl(query, keep_blank_values=True)
    return " ".join(f"--{name.replace('_', '-')} {shlex.quote(value)}" for name, value in pairs)
