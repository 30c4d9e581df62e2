"""The report as data, and so its JSON format.

Shares run from 0 to 1, and are null where nothing was counted. A field with a default is one that an earlier version
did not write. Each `filter` is the query of `/v1/records` that lists the records concerned.
"""

from datetime import UTC, datetime

from msgspec import Struct


class Entropy(Struct):
    """How much choice the model had. Responses whose entropy is skewed are left out."""

    responses: int
    nats_per_token: float | None
    nats_per_response: float | None
    token_histogram: list[int]
    response_histogram: list[int]


class Forecast(Struct):
    """What the default mark would give the responses that are `off` by policy. The counts are expected values."""

    responses: int
    """The `off` responses that have the log-probabilities for a forecast, or are greedy and need none."""
    detectable: float
    with_scorer: float
    obstacles: dict[str, float]
    """Why the others would not be detectable."""
    entropy: Entropy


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
    """It covers the responses that had the mark applied."""
    matchable: int = 0
    """The responses that are not detectable, but have fingerprints for served match."""
    near_ties: int = 0
    with_scorer: float | None = None
    """An estimate of how many the detector finds when the model re-reads each text, as it does by default."""
    if_marked: Forecast | None = None


class GroupFigures(Struct):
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
    with_scorer: float | None = None
    """An estimate, as a share of all responses."""
    if_marked: float | None = None
    """A forecast: the share of the `off` responses that would be detectable if they were marked."""


class Change(Struct):
    """A share that differs from the range before, beyond chance."""

    figure: str
    """An outcome, `if_marked`, or `traffic` for a tenant's, model's or workload's share of all responses."""
    before: float
    after: float
    of: str | None
    """`tenant`, `model` or `workload`; null for all responses."""
    name: str | None


class EarlierRange(Struct):
    """The range before the report's own, under the same filters."""

    since: datetime
    until: datetime
    responses: int
    headline: Headline
    whole: bool
    """False if some of its records have expired, were lost or differ from their seals."""
    changes: list[Change]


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
    """A time in which `observed` of a backend's `responses` lacked the mark (`missing`), or were found (`weaker`)."""

    kind: str
    backend: str
    first: datetime
    last: datetime
    responses: int
    observed: int
    expected: float
    filter: str = ""


class BackendTokens(Struct):
    """A backend's own count of the tokens that it generated between two times, beside the gateway's."""

    backend: str
    first: datetime
    last: datetime
    generated: int
    probes: int
    """Tokens that the gateway's own probes asked for."""
    recorded: int
    """Tokens in the records of the report's periods that those times touch."""
    gap: int
    """Tokens that neither explains, or 0 if they are few enough to be those of requests under way."""


class Acknowledgement(Struct):
    by: str
    reason: str
    time: datetime


class Tampering(Struct):
    """A place where the ledger differs from what was sealed."""

    kind: str
    tenant: str
    first: datetime
    last: datetime
    count: int
    detail: str
    filter: str
    acknowledged: Acknowledgement | None = None


class Seals(Struct):
    check: str
    """`full`; `quick`, where signed totals stood in for records; or `none`, where nothing is sealed."""
    seals: int
    records: int
    """The records that were read, and checked against those seals."""
    in_totals: int
    unsealed: int
    signatures: bool
    """Whether there was a public key to check them with."""
    witnessed: bool
    """Whether the newest seals were known from outside Redis."""


class Expired(Struct):
    """Responses whose records have been deleted. They are counted by whole days, and in no other figure."""

    tenant: str
    before: datetime
    responses: int
    statuses: dict[str, int]


class CallerUsage(Struct):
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


class ReportFilter(Struct):
    tenants: tuple[str, ...]
    models: tuple[str, ...]
    keys: tuple[str, ...]
    workloads: tuple[str, ...]
    since: datetime | None
    until: datetime | None
    others: dict[str, tuple[str, ...]] = {}
    """Further filters, by their parameters."""

    @property
    def names(self) -> dict[str, tuple[str, ...]]:
        """Every filter but the times, by its parameter."""
        own = {"tenant": self.tenants, "model": self.models, "key": self.keys, "workload": self.workloads}
        return own | self.others


class Gain(Struct):
    """By how much a figure is expected to rise, as a share of all the report's responses."""

    figure: str
    """`detectable_responses`, `with_scorer` or `matchable`."""
    low: float
    high: float


class RemedyStep(Struct):
    who: str
    action: str
    files: tuple[str, ...] = ()
    """Paths in the config folder."""
    setting: str | None = None
    command: str | None = None
    gains: tuple[Gain, ...] = ()


class Remedy(Struct):
    title: str
    finding: str
    responses: int
    filter: str | None
    steps: list[RemedyStep]


class Report(Struct, kw_only=True):
    version: int = 1
    generated: datetime
    scope: ReportFilter
    alpha: float = 0.01
    """The false-positive rate behind `detectable`."""
    first: datetime | None
    last: datetime | None
    headline: Headline
    total: Figures
    groups: list[GroupFigures]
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
    usage: list[CallerUsage] = []
    expired: list[Expired] = []
    seals: Seals | None = None
    tampering: list[Tampering] = []
    filters: dict[str, str] = {}
    """A filter for each outcome and warning, and for `long_unmarked`, `incomplete`, `estimated` and `skewed`."""
    remedies: list[Remedy] = []
    """What `advice` says, in parts."""
    previous: EarlierRange | None = None
    """Null if the range has no start or the one before has no records, and in a bundle."""
    backend_tokens: list[BackendTokens] = []

    @property
    def breakdowns(self) -> dict[str, dict[str, Figures]]:
        return {"tenant": self.tenants, "model": self.models, "workload": self.workloads}

    @property
    def observing(self) -> bool:
        """Whether all its responses are unmarked by policy, so that the forecast is the answer."""
        return 0 < self.total.outcomes["off"] == self.total.responses

    def entropy_of(self, figures: Figures) -> Entropy:
        """Return the entropy to chart: that of the marked responses, or of the unmarked ones if none is marked."""
        return figures.if_marked.entropy if figures.if_marked and not self.total.entropy.responses else figures.entropy


def utc(seconds: float) -> datetime:
    return datetime.fromtimestamp(seconds, UTC)


def biggest_loss(counts: dict[str, int]) -> str | None:
    """Return the commonest of the outcomes of responses, or of the fates of tokens, that is not a success."""
    losses = {cause: count for cause, count in counts.items() if count and cause not in ("detectable", "carrying")}
    return max(losses, key=losses.__getitem__, default=None)
