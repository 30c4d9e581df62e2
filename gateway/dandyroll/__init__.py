"""Detect watermarks, read records, and check bundles and signed results. See docs/python.md."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from os import PathLike
from pathlib import Path
from typing import Any

from dandyroll_engine.detect import (
    Candidate,
    Detection,
    DetectionError,
    Detector,
    GroupDetection,
    Hints,
    Reading,
    Sampling,
    Scorer,
    Span,
    Watermark,
)
from dandyroll_engine.detect.verdict import DEFAULT_ALPHA, check_alpha
from dandyroll_gateway.attribution.catalogue import Catalogue
from dandyroll_gateway.attribution.evidence import Check, SignedResult, about, read_signed, reproduce
from dandyroll_gateway.attribution.result import PublicResult, Result
from dandyroll_gateway.attribution.search import Question, Search
from dandyroll_gateway.attribution.wording import Explanation, explain
from dandyroll_gateway.audit import bundle
from dandyroll_gateway.audit.bundle import BundleError, VerifiedBundle
from dandyroll_gateway.audit.query import parse_filters
from dandyroll_gateway.audit.service import LedgerError, Records, Source, opened
from dandyroll_gateway.backends.scorer import scorers_of
from dandyroll_gateway.documents.files import File
from dandyroll_gateway.documents.rows import Row
from dandyroll_gateway.ledger.records.record_json import Record
from dandyroll_gateway.ledger.signing import SigningError, read_public_keys
from dandyroll_gateway.ledger.storage.connection import connect, redis_url
from dandyroll_policies.config import load_config
from dandyroll_policies.files import ConfigError

__all__ = [
    "BundleError",
    "Candidate",
    "Check",
    "ConfigDetector",
    "ConfigError",
    "Detection",
    "DetectionError",
    "Detector",
    "Explanation",
    "GroupDetection",
    "Hints",
    "LedgerError",
    "PublicResult",
    "Reading",
    "Record",
    "Records",
    "Result",
    "Sampling",
    "Scorer",
    "SignedResult",
    "SigningError",
    "Span",
    "VerifiedBundle",
    "Watermark",
    "explain",
    "open_detector",
    "open_records",
    "reproduce",
    "verify_bundle",
    "verify_results",
]

AnyPath = str | PathLike[str]


class ConfigDetector:
    """Tries every key of a config folder and its ledger, as `dandyroll detect --config` does."""

    def __init__(self, search: Search) -> None:
        self._search = search

    def detect(self, content: str | list[int], **hints: Any) -> Result:
        """Examine a text or token ids. The hints are the fields of a row, such as `tenant` and `prompt`."""
        if isinstance(content, str):
            return self._examine(Row(source="", text=content, hints=hints))
        return self._examine(Row(source="", hints=hints | {"token_ids": content}))

    def detect_file(self, path: AnyPath, **hints: Any) -> Result:
        """Examine a file of any format that the command reads, as one text."""
        return self._examine(Row(source="", file=File(Path(path).name, Path(path).read_bytes()), hints=hints))

    def _examine(self, row: Row) -> Result:
        for name in row.hints.keys() - Question.__struct_fields__:
            raise DetectionError(f"there is no hint {name}", name)
        result = self._search.examine(row).answer
        assert isinstance(result, Result)  # the audience is an auditor
        return result


@contextmanager
def open_detector(
    config: AnyPath, *, alpha: float = DEFAULT_ALPHA, scorer: Scorer | None = None, use_backends: bool = True
) -> Iterator[ConfigDetector]:
    """Open a config folder and its ledger. With `use_backends`, a backend re-scores the texts that stay open."""
    loaded, options = load_config(Path(config)), {"alpha": check_alpha(alpha), "scorer": scorer}
    scorers = scorers_of(loaded)
    with redis_url(loaded.folder, loaded.settings) as url, connect(url) as client:
        with opened(Source.of(loaded, url)) as (ledger, _):
            catalogue = Catalogue.of_config(loaded, ledger, scorers)
        yield ConfigDetector(Search(catalogue, options, client, scorers if use_backends else {}))


@contextmanager
def open_records(
    config: AnyPath, *, tenants: Sequence[str] = (), since: str | None = None, until: str | None = None
) -> Iterator[Records]:
    """Open the records of these tenants, or of all. `since` and `until` are ages such as `7d`, or ISO dates."""
    selection = parse_filters({"tenant": tenants, "since": since, "until": until})
    loaded = load_config(Path(config), need="settings")
    with redis_url(loaded.folder, loaded.settings) as url:
        yield Records(Source.of(loaded, url), selection)


def verify_results(path: AnyPath, public_key: AnyPath, text: AnyPath | None = None) -> list[SignedResult]:
    """Check a file of signed results, or raise SigningError. With a `text`, return only those that are about it."""
    results = read_signed(Path(path).read_bytes(), read_public_keys(Path(public_key).read_bytes()))
    return about(results, Path(text).read_bytes()) if text else results


def verify_bundle(path: AnyPath, public_key: AnyPath) -> bundle.VerifiedBundle:
    """Check a bundle's signature, seals and figures, or raise BundleError."""
    with Path(path).open("rb") as file:
        return bundle.verify_bundle(file, read_public_keys(Path(public_key).read_bytes()))
