"""The detector knows how a tenant with `unmarkable: near_ties` samples, without being told."""

from dataclasses import replace

import numpy as np
import pytest

from dandyroll_engine.contexts import is_keyed
from dandyroll_engine.detect import Detector, Hints, Sampling, Watermark
from dandyroll_engine.kernels.cpu import Draw, draw, truncated
from dandyroll_engine.sampling import near_ties_sampling
from dandyroll_gateway.attribution.catalogue import Catalogue
from dandyroll_gateway.ledger.storage.connection import connect
from dandyroll_harness.gateway import write_config
from dandyroll_policies.config import load_config

MARK, MARGIN = Watermark(key="k", scheme="gumbel"), 0.7
HINTS = {"none": Hints(), "greedy": Hints("Go on.", Sampling(0)), "cool": Hints("Go on.", Sampling(0.2))}


def tied_text(model, key, length=24):
    tokens = model.write(4, seed=key)[:1]
    while len(tokens) < length:
        reading, logits, output = (
            model.read(tokens, np.zeros(1, int)),
            np.full(4000, -np.inf, np.float32),
            np.array(tokens),
        )
        logits[reading.rivals[0]] = reading.rival_logprobs[0]
        keyed = is_keyed(output[:0], output, 4, MARK.dedup)
        row = Draw(0, len(tokens), MARK, key, output[-4:] if keyed else None, greedy=not keyed)
        tokens.append(int(draw(truncated(logits, near_ties_sampling(MARGIN))[None], [row])[0]))
    return tokens


def knowing(candidates):
    return [replace(candidate, tie_margin=MARGIN) for candidate in candidates]


@pytest.mark.parametrize("hints", HINTS)
def test_knowing_the_margin_gives_more_evidence_and_our_text_is_never_denied(model, candidates, hints):
    gains = []
    for key in range(40):
        text, own = tied_text(model, key), candidates(key)
        plain, told = (Detector(each, scorer=model).detect(text, HINTS[hints]) for each in (own, knowing(own)))
        assert told.verdict != "not_watermarked" and "greedy" not in told.reason
        gains.append(np.log10(plain.p_value / told.p_value))
    assert np.mean(gains) > 0.1


def test_the_wrong_keys_stay_at_their_false_positive_rate(model, candidates):
    detector = Detector(knowing(candidates(np.arange(100, 600))), scorer=model)
    p_values = np.concatenate([detector.p_values(tied_text(model, key)) for key in range(10)])
    assert 0.02 < np.mean(p_values <= 0.05) < 0.06


def test_a_key_with_and_without_near_ties_is_paid_for_once(candidates):
    (merged,) = Detector([*candidates(1), *knowing(candidates(1))]).candidates
    assert merged.tie_margin == MARGIN


def test_the_margin_comes_from_the_tenants_policy(tmp_path, redis_url):
    tenants = {
        "acme": {"watermark": {"key": "acme-1"}, "models": {"coder": {"unmarkable": "near_ties", "tie_margin": 0.9}}},
        "beta": {"watermark": {"key": "beta-1"}},
    }
    config = load_config(write_config(tmp_path, [{"url": "http://127.0.0.1:9", "watermark": "plugin"}], tenants))
    with connect(redis_url) as client:
        catalogue = Catalogue.of_config(config, client, {})
    found, _ = catalogue.candidates(catalogue.entries, for_text=False)
    assert {each.mark.key: each.tie_margin for each in found} == {"acme-1": 0.9, "beta-1": None}
