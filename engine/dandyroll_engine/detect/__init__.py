"""Find a watermark in a text. See docs/detection.md, and start reading at `detector.py`.

`LocalScorer`, which needs torch, is in `dandyroll_engine.detect.local_scorer`.
"""

from dandyroll_engine import DetectionError
from dandyroll_engine.detect.candidates import Candidate
from dandyroll_engine.detect.detector import Detector
from dandyroll_engine.detect.groups import GroupDetection
from dandyroll_engine.detect.scorer import Hints, Reading, Scorer
from dandyroll_engine.detect.verdict import Detection, Span
from dandyroll_engine.sampling import Sampling
from dandyroll_engine.watermark import Watermark

__all__ = [
    "Candidate",
    "Detection",
    "DetectionError",
    "Detector",
    "GroupDetection",
    "Hints",
    "Reading",
    "Sampling",
    "Scorer",
    "Span",
    "Watermark",
]
