"""The report as data, and so its JSON format. Shares run from 0 to 1, and are null where nothing was counted."""

from datetime import datetime

from msgspec import Struct, field


class Entropy(Struct):
    """Over the responses that had the mark applied, but for those whose entropy is skewed."""

    responses: int
    nats_per_token: float | None
    nats_per_response: float | None
    token_histogram: list[int]
    response_histogram: list[int]


class Figures(Struct):
    responses: int
    tokens: int
    scored_tokens: int
    carrier_nats: float
    statuses: dict[str, int]
    marked_tokens: int
    detectable_tokens: int
    outcomes: dict[str, int]
    token_fates: dict[str, int]
    warnings: dict[str, int]
    long_unmarked: dict[str, int]
    long_weak: int
    incomplete: int
    estimated: int
    skewed: int
    entropy: Entropy
    matchable: int = 0
    """Not detectable, but with fingerprints for served match."""
    near_ties: int = 0


class Group(Struct):
    tenant: str
    model: str
    workload: str
    figures: Figures


class Headline(Struct):
    marked_responses: float | None
    marked_tokens: float | None
    detectable_responses: float | None
    detectable_tokens: float | None
    biggest_loss: str | None
    """The commonest outcome after `detectable`."""
    biggest_token_loss: str | None


class Point(Struct):
    scored_tokens: int
    responses: int
    detected: int
    observed: float
    low: float
    high: float
    forecast: float


class Need(Struct):
    """Scored tokens for 95% detection: `about`, `at_most` or `more_than` this many."""

    bound: str
    scored_tokens: int


class Curve(Struct):
    test: str
    candidates: int
    points: list[Point]
    need: Need | None


class Period(Struct):
    start: datetime
    figures: Figures


class Key(Struct):
    tenant: str
    model: str
    key: str
    scheme: str
    responses: int
    first: datetime
    last: datetime


class Rotation(Struct):
    time: datetime
    tenant: str
    previous: str
    key: str


class Incident(Struct):
    """`missing`: `observed` of the `responses` lacked the mark. `weaker`: only so many were detected."""

    kind: str
    backend: str
    first: datetime
    last: datetime
    responses: int
    observed: int
    expected: float
    filter: str = ""
    """The query of `/v1/records` that lists them, as is every `filter`."""


class Tampering(Struct):
    """A place where the ledger differs from what was sealed."""

    kind: str
    tenant: str
    first: datetime
    last: datetime
    count: int
    detail: str
    filter: str


class Seals(Struct):
    check: str
    """`full`; `quick`, where signed totals stood in for records; or `none`, where nothing is sealed."""
    seals: int
    records: int
    """Read, and checked against those seals."""
    in_totals: int
    unsealed: int
    signatures: bool
    """Whether there was a public key to check them with."""
    witnessed: bool
    """Whether the newest seals were known from outside Redis."""


class Expired(Struct):
    """Counted by whole days, and in no other figure."""

    tenant: str
    before: datetime
    responses: int
    statuses: dict[str, int]


class Usage(Struct):
    tenant: str
    caller: str
    """The token's name, if it has one."""
    requests: int
    prompt_tokens: int
    completion_tokens: int


class Loss(Struct):
    tenant: str
    records: int
    first: datetime
    last: datetime


class Example(Struct):
    id: str
    choice: int
    time: datetime
    tenant: str
    model: str
    workload: str
    answer_tokens: int
    cause: str


class Scope(Struct):
    tenants: tuple[str, ...]
    models: tuple[str, ...]
    keys: tuple[str, ...]
    workloads: tuple[str, ...]
    since: datetime | None
    until: datetime | None
    others: dict[str, tuple[str, ...]] = field(default_factory=dict)
    """Further filters, by their parameters."""

    @property
    def narrower_than_tenants(self) -> bool:
        return bool(self.models or self.keys or self.workloads or self.others.keys() - {"alpha"})


class LedgerState(Struct):
    """What a report says that no record tells."""

    lost: list[Loss]
    expired: list[Expired]
    seals: Seals | None
    tampering: list[Tampering]


class Step(Struct):
    who: str
    action: str
    files: tuple[str, ...] = ()
    """In the config folder."""
    setting: str | None = None
    command: str | None = None


class Remedy(Struct):
    title: str
    finding: str
    responses: int
    filter: str | None
    steps: list[Step]


class Report(Struct, kw_only=True):
    version: int = 1
    generated: datetime
    scope: Scope
    alpha: float = 0.01
    """The false-positive rate behind `detectable`. A field with a default is one that version 0.1 did not write."""
    first: datetime | None
    last: datetime | None
    headline: Headline
    total: Figures
    groups: list[Group]
    tenants: dict[str, Figures]
    models: dict[str, Figures]
    workloads: dict[str, Figures]
    backends: dict[str, Figures]
    token_histogram_edges: tuple[float, ...]
    response_histogram_edges: tuple[float, ...]
    period_seconds: int
    periods: list[Period]
    keys: list[Key]
    rotations: list[Rotation]
    surface: dict[str, list[Curve]]
    """By workload."""
    incidents: list[Incident]
    lost: list[Loss]
    latest_long_unmarked: list[Example]
    advice: list[str]
    usage: list[Usage] = field(default_factory=list)
    expired: list[Expired] = field(default_factory=list)
    seals: Seals | None = None
    tampering: list[Tampering] = field(default_factory=list)
    filters: dict[str, str] = field(default_factory=dict)
    """For each outcome and warning, and for `long_unmarked`, `incomplete`, `estimated` and `skewed`."""
    remedies: list[Remedy] = field(default_factory=list)
    """What `advice` says, in parts."""
