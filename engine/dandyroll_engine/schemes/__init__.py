"""One file a scheme: its score, its null distribution and what it does to a token's keyed values."""

import math

from dandyroll_engine.schemes.base import Scheme
from dandyroll_engine.schemes.dual_key_gumbel import DualKeyGumbel
from dandyroll_engine.schemes.greenlist import Greenlist
from dandyroll_engine.schemes.gumbel import Gumbel
from dandyroll_engine.schemes.synthid import SynthID
from dandyroll_engine.watermark import Watermark

__all__ = ["Scheme", "scheme_of"]


def scheme_of(mark: Watermark) -> Scheme:
    match mark.scheme:
        case "gumbel":
            return Gumbel()
        case "dual_key_gumbel":
            return DualKeyGumbel(mark.alpha)
        case "synthid":
            return SynthID(mark.layers)
        case "greenlist":
            return Greenlist(mark.gamma, math.inf if mark.hard else mark.delta)
