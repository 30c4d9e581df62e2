"""Compile detection's kernels into numba's cache, so that no later process waits for that."""

from functools import cache

import numpy as np

from dandyroll_engine.detect import rescoring, spans
from dandyroll_engine.detect.candidates import Candidate, families_of
from dandyroll_engine.detect.detector import Detector
from dandyroll_engine.detect.scorer import RIVALS, Reading
from dandyroll_engine.watermark import Watermark


@cache
def warm_detection() -> None:
    ids, candidate = np.arange(100), Candidate(Watermark(key="any"), secret=0, tokenizer=None)
    Detector([candidate], spans=True).detect(ids)
    reading = Reading(np.full(100, -1.0), np.zeros((100, RIVALS), np.int64), np.full((100, RIVALS), -3.0))
    version = rescoring.ReadVersion(ids, rescoring.sampled(reading, rescoring.USUAL_SAMPLING), 1, np.ones(100))
    (family,) = families_of([candidate])
    rescoring.RescoredTest(family, [version], rescoring.WITHOUT_PROMPT).outcomes(family.subkeys)
    family.scheme.outcomes(np.zeros((1, 2, 100), np.uint32))
    list(spans.scanned_stretches(np.ones(100), None))
