"""From a finding to its requests: the filter that lists them, as a URL's query or as options."""

import shlex
from collections.abc import Sequence
from datetime import datetime
from urllib.parse import parse_qsl, urlencode

from dandyroll_gateway.audit.report import Scope


def filter_for(scope: Scope, **narrower: str | int | datetime | Sequence[str]) -> str:
    """The query of `/v1/records` for the report's own selection, with these parameters in place of its own."""
    own = {"tenant": scope.tenants, "model": scope.models, "key": scope.keys, "workload": scope.workloads}
    parameters = own | scope.others | {"since": scope.since, "until": scope.until} | narrower
    spelled = {
        name: value.isoformat(timespec="milliseconds").replace("+00:00", "Z") if isinstance(value, datetime) else value
        for name, value in parameters.items()
        if value is not None
    }
    return urlencode(spelled, doseq=True, safe=":/")


def as_options(query: str) -> str:
    """For `dandyroll audit --records`, quoted for a shell."""
    pairs = parse_qsl(query, keep_blank_values=True)
    return " ".join(f"--{name.replace('_', '-')} {shlex.quote(value)}" for name, value in pairs)
