"""Detect watermarks, read records, and check bundles and signed results. See docs/python.md."""

from dandyroll._api import ConfigDetector, open_detector, open_records, verify_bundle, verify_results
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
from dandyroll_gateway.attribution.reproduce import Check, reproduce
from dandyroll_gateway.attribution.result import PublicResult, Result
from dandyroll_gateway.attribution.signed import SignedResult
from dandyroll_gateway.attribution.wording import Explanation, explain
from dandyroll_gateway.audit.bundle import BundleError, VerifiedBundle
from dandyroll_gateway.audit.service import LedgerError, Records
from dandyroll_gateway.ledger.record_json import Record
from dandyroll_gateway.ledger.signing import SigningError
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
