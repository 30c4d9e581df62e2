"""P-values are honest: far into the tail, on a handful of tokens, and in every mode on human text."""

import numpy as np
import pytest
from scipy import integrate, stats

from dandyroll_engine.carrier import summarise
from dandyroll_engine.carrier.p_values import BINS, text_test
from dandyroll_engine.detect import Detector, Hints, Sampling, Watermark
from dandyroll_engine.detect.rescoring import replay_probabilities
from dandyroll_engine.detect.weighted import Null, Terms
from dandyroll_engine.schemes import DualKeyGumbel, scheme_of
from dandyroll_harness.toy_model import as_generation

SCHEMES = ("gumbel", "dual_key_gumbel", "synthid", "greenlist")


def terms_of(blur, trust):
    marked = replay_probabilities(blur)
    return Terms(marked[0] + trust * (marked - marked[0]))


def assert_rates(p_values, *, at_least=0.0):
    for level in (0.01, 0.001):
        count = (p_values <= level).sum()
        assert stats.binom.ppf(0.001, p_values.size, level * at_least) <= count
        assert count <= stats.binom.isf(0.001, p_values.size, level)


@pytest.mark.parametrize("alpha", [0.1, 0.5, 0.9])
@pytest.mark.parametrize("scored", [1, 32, 400])
def test_the_two_key_tail_matches_numerical_integration(alpha, scored):
    score, (light, heavy) = 0.9 * stats.gamma.isf(1e-12, scored), sorted((alpha, 1 - alpha))

    def density(second):
        return stats.gamma.pdf(second, scored) * stats.gamma.sf((score - light * second) / heavy, scored)

    exact = integrate.quad(density, 0, 3 * scored + 100, epsabs=0, points=[scored])[0]
    assert 0.999 < DualKeyGumbel(alpha).p_value(np.array([score]), np.array([scored]))[0] / exact < 1.06


@pytest.mark.parametrize("bins", [[39] * 12, [37], [36] * 3, [11] * 40, [5, 15, 25, 30] * 10, [20, 30] * 200])
def test_the_lattice_null_matches_simulation_even_for_a_few_rare_tokens(bins):
    terms, rng = terms_of(0.5, 0.75), np.random.default_rng(0)
    null = Null(terms, np.bincount(bins, minlength=BINS))
    outcomes = rng.choice(len(terms.chances), (4_000_000 // max(40, len(bins)), len(bins)), p=terms.chances)
    sums = terms.values[bins, outcomes].sum(axis=1)
    cuts = np.quantile(sums, [0.5, 0.9, 0.99], method="lower")
    assert null.p_values(cuts) == pytest.approx([(sums >= cut).mean() for cut in cuts], rel=0.25)
    assert_rates(null.p_values(sums))


def test_the_lattice_null_keeps_falling_where_the_transform_cannot_see():
    terms = terms_of(0.2, 0.85)
    null, best = Null(terms, 100 * np.bincount([28], minlength=BINS)), 100 * terms.values[28].max()
    chance_of_best = terms.chances[terms.values[28] == terms.values[28].max()].sum() ** 100
    assert chance_of_best <= null.p_values(np.array([best]))[0] < 1e-40
    assert null.p_values(np.array([int(null.threshold(1e-20)) + 1]))[0] <= 1e-20


@pytest.mark.parametrize("scheme", SCHEMES)
def test_one_key_gets_the_p_value_of_the_plain_test(scheme, candidates, human_ids):
    ids = human_ids[5000:5250]
    plain = text_test(ids, scheme_of(Watermark(key="k", scheme=scheme)), 7, 4)
    result = Detector(candidates(7, scheme)).detect(ids)
    assert result.scored_tokens == plain.scored_tokens
    assert result.p_value == pytest.approx(plain.p_value, rel=1e-9)


@pytest.mark.parametrize("scheme", SCHEMES)
@pytest.mark.parametrize("mode", ["text", "spans", "rescored", "informed"])
def test_false_positives_on_human_text(scheme, mode, candidates, human_ids, model):
    scorer = model if mode in ("rescored", "informed") else None
    detector = Detector(candidates(range(200), scheme), spans=mode == "spans", scorer=scorer)
    hints = Hints("Explain.", Sampling(0.7, 0.95)) if mode == "informed" else Hints()
    p_values = np.array([detector.p_values(ids, hints) for ids in human_ids[:15_000].reshape(-1, 150)])
    assert_rates(p_values, at_least=0.5)


def test_repeated_text_is_no_evidence(candidates):
    detector = Detector(candidates(range(2000)))
    assert_rates(detector.p_values("All work and no play makes a dull boy. " * 300))


def test_every_candidate_is_paid_for_once(candidates, human_ids):
    ids = human_ids[:250]
    alone = Detector(candidates(range(50))).p_values(ids).min()
    result = Detector(candidates(range(50)) * 2).detect(ids)
    assert (result.candidates, result.correction) == (50, pytest.approx(50))
    assert result.p_value_uncorrected == alone
    assert result.p_value == min(1, 50 * alone)


def test_a_record_and_a_detection_give_two_keys_the_same_p_value(candidates, model):
    mark = Watermark(key="k", scheme="dual_key_gumbel")
    ids = model.write(29, mark, 3)
    recorded = summarise(as_generation(ids, np.full(29, -1.0)), mark, 3).p_values[0, 0]
    assert recorded == pytest.approx(Detector(candidates(3, mark.scheme)).detect(ids).p_value, rel=1e-6, abs=0)
