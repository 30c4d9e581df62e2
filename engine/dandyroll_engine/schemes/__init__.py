"""One file a scheme: its score, its null distribution and what it does to a token's keyed values."""

from dandyroll_engine.schemes.base import Scheme
from dandyroll_engine.schemes.dual_key_gumbel import DualKeyGumbel
from dandyroll_engine.schemes.gumbel import Gumbel
from dandyroll_engine.watermark import Watermark

__all__ = ["Scheme", "scheme_of"]


def scheme_of(mark: Watermark) -> Scheme:
    match mark.scheme:
        case "gumbel":
            return Gumbel()
        case "dual_key_gumbel":
            return DualKeyGumbel(mark.alpha)
    raise NotImplementedError(mark.scheme)
