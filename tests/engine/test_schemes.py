"""Each scheme's scores and p-values, against their definitions."""

import numpy as np
import pytest
from scipy import stats

from dandyroll_engine.carrier.p_values import BIN_PROBABILITIES
from dandyroll_engine.schemes import Greenlist, SynthID, scheme_of
from dandyroll_engine.watermark import Watermark

WORDS = np.random.default_rng(0).integers(2**32, size=(3, 1, 50), dtype=np.uint32)
VARIANTS = [
    {"scheme": "gumbel"},
    {"scheme": "dual_key_gumbel"},
    *({"scheme": "synthid", "layers": layers} for layers in (1, 6, 30, 32)),
    {"scheme": "greenlist"},
    {"scheme": "greenlist", "gamma": 0.9, "delta": 20},
    {"scheme": "greenlist", "gamma": 0.01, "hard": True},
]


@pytest.mark.parametrize("layers", [1, 9, 30, 32])
@pytest.mark.parametrize("weighted", [False, True])
def test_synthid_scores_are_means_of_the_top_bits(layers, weighted):
    scheme, g = SynthID(layers, weighted), WORDS[:, 0, :, None] >> (31 - np.arange(layers)) & 1
    expected = np.average(g, axis=2, weights=np.arange(layers, 0, -1) if weighted else None).mean(axis=1)
    assert scheme.mean_score(scheme.scores(WORDS).sum(axis=1), np.array(50)) == pytest.approx(expected)


@pytest.mark.parametrize(("layers", "scored"), [(1, 12), (3, 5), (30, 1), (30, 6)])
def test_the_weighted_p_value_is_close_and_never_too_small_in_the_tail(layers, scored):
    chances = np.ones(1)
    for weight in list(range(1, layers + 1)) * scored:
        chances = (np.pad(chances, (0, weight)) + np.pad(chances, (weight, 0))) / 2
    exact = chances[::-1].cumsum()[::-1]
    given = SynthID(layers).p_value(np.arange(len(exact), dtype=float), np.array(scored))
    assert given == pytest.approx(exact, abs=0.01)
    assert (given >= exact)[exact < 0.02].all()


def test_counts_have_exact_binomial_p_values():
    green = np.arange(41.0)
    assert Greenlist(0.25, 2).p_value(green, np.array(40)) == pytest.approx(
        stats.binom.sf(green - 1, 40, 0.25), abs=0, rel=1e-9
    )
    assert SynthID(4, False).p_value(green, np.array(10)) == pytest.approx(
        stats.binom.sf(green - 1, 40, 0.5), abs=0, rel=1e-9
    )


def test_the_green_list_and_its_z_score():
    scheme = Greenlist(0.25, 2)
    assert scheme.scores(np.array([[0, 2**30 - 1, 2**30, 2**32 - 1]], np.uint32)).tolist() == [1, 1, 0, 0]
    assert scheme.z_score(np.array(24.0), np.array(48)) == pytest.approx(4)


@pytest.mark.parametrize("fields", VARIANTS, ids=str)
def test_a_token_without_a_choice_looks_unmarked(fields):
    scheme = scheme_of(Watermark(key="a", **fields))
    words = np.random.default_rng(1).integers(2**32, size=(2, 200_000), dtype=np.uint32)
    scores, (mean, variance, _) = scheme.scores(words[: len(scheme.subkeys(0))]), scheme.score_cumulants(np.ones(1))[0]
    assert scores.mean() == pytest.approx(mean, abs=4 * (variance / len(scores)) ** 0.5)
    assert scores.var() == pytest.approx(variance, rel=0.06)
    for chances in (scheme.outcome_probabilities(BIN_PROBABILITIES), scheme.typical_probabilities(BIN_PROBABILITIES)):
        observed = np.bincount(scheme.outcomes(words), minlength=chances.shape[1]) / len(scores)
        assert observed == pytest.approx(chances[0], abs=0.004)
        assert chances.sum(axis=1) == pytest.approx(1)
        assert (chances[0] > 0).all()
    assert scheme.p_value(np.zeros(1), np.zeros(1, int)) == 1
