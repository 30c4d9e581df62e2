"""An outcome becomes its records. No I/O."""

from functools import lru_cache
from typing import cast

import numpy as np

from dandyroll_engine.carrier import Generation, summarise
from dandyroll_engine.carrier.raw_logprobs import sampled_logprobs
from dandyroll_engine.summary import Summary
from dandyroll_engine.watermark import Watermark
from dandyroll_gateway.ledger.fingerprints import fingerprint_words
from dandyroll_gateway.ledger.key_history import key_fingerprint
from dandyroll_gateway.ledger.record import ENDINGS, Api, Ending, Facts, Status, encode, encode_labels, field_of
from dandyroll_gateway.ledger.store import Entry, served_member
from dandyroll_gateway.outcome import Outcome, Record
from dandyroll_gateway.wire.track import Choice
from dandyroll_policies.warning_flags import Warnings

_NO_MARK = Watermark(key="none", scheme="gumbel")
"""Stands in where the policy is off, so that the record still says how much entropy there was."""

_served_member = lru_cache(maxsize=4096)(served_member)


def records_of(outcome: Outcome) -> list[Record]:
    all_seen = outcome.has_ids and outcome.usage.completion_tokens == outcome.tokens_seen
    return [_record(outcome, index, choice, all_seen) for index, choice in enumerate(outcome.choices)]


def _record(outcome: Outcome, index: int, choice: Choice, all_seen: bool) -> Record:
    name, tenant, usage = outcome.caller.name, outcome.caller.tenant, outcome.usage
    generation = _as_sampled(outcome, choice)
    mark, summary, status = _judge(outcome, generation)
    all_known = sum(summary.histogram.tolist()) == len(generation.tokens)
    fingerprints = b""
    if tenant.served_match:
        fingerprints = fingerprint_words(outcome.config, name, choice.all_text, generation.logprobs, outcome.tokenizer)
    facts = Facts(
        status=status,
        ending=_ending(outcome, choice),
        api=cast(Api, outcome.api),
        entropy=outcome.entropy,
        unmarkable=outcome.policy.unmarkable,
        complete=all_seen and all_known and choice.finish_reason is not None,
        warnings=outcome.decision.warnings,
        choices=len(outcome.choices),
        prompt_tokens=usage.prompt_tokens,
        completion_tokens=-1 if usage.completion_tokens is None else usage.completion_tokens,
        sampling=outcome.decision.sampling,
        user=outcome.pseudonym,
        fingerprinted=bool(fingerprints),
        missing_nats=-summary.log_ratio if status == "missing" else 0,
    )
    workload = outcome.workload or choice.workload
    labels = encode_labels(outcome.model, workload, outcome.backend.name, mark, outcome.caller.token_name)
    applied = mark if status != "bypassed" else None
    entry = Entry(
        name,
        field_of(outcome.id, index),
        encode(facts, summary, labels),
        tenant.retention,
        served=_served_member(name, outcome.model, outcome.tokenizer, mark) if mark else None,
        fingerprints=fingerprints,
        key_fingerprint=key_fingerprint(applied.key, outcome.config.keys[applied.key]) if applied else None,
    )
    return Record(facts, summary, mark, entry)


def _as_sampled(outcome: Outcome, choice: Choice) -> Generation:
    generation, decision = choice.generation(), outcome.decision
    if decision.sampling.greedy or (decision.state == "bypassed" and Warnings.BEAM_SEARCH in decision.warnings):
        return generation._replace(logprobs=np.zeros(len(generation.tokens)))
    if choice.alternatives:
        logprobs = sampled_logprobs(generation.logprobs, choice.alternatives_by_token(), decision.sampling)
        return generation._replace(logprobs=logprobs)
    return generation


def _judge(outcome: Outcome, generation: Generation) -> tuple[Watermark | None, Summary, Status]:
    """The mark that the text bears, or was to bear; the figures under it; and the status."""
    mark = outcome.decision.mark
    if mark is None:
        return None, summarise(generation, _NO_MARK, 0), "off"

    def under(mark: Watermark) -> Summary:
        speculative = False if outcome.backend.plugin else outcome.backend.speculative
        return summarise(generation, mark, outcome.config.keys[mark.key], speculative=speculative)

    summary = under(mark)
    if not outcome.has_ids:
        summary.p_values[:] = 1
    if outcome.decision.state == "bypassed":
        return mark, summary, "bypassed"
    if not outcome.has_ids:
        return mark, summary, "unchecked"
    if (finding := summary.finding) != "missing":
        return mark, summary, finding

    # During a rotation, a stock engine can come back under the tenant's other key before we are told.
    for other in outcome.policy.marks:
        if other != mark and (found := under(other)).p_values[0].min() < 1e-5:
            return other, found, "marked"
    # Raw log-probabilities overstate the entropy that is left after a bias or a penalty.
    return mark, summary, "weak" if outcome.entropy == "skewed" else "missing"


def _ending(outcome: Outcome, choice: Choice) -> Ending:
    if choice.finish_reason:
        return next((ending for ending in ENDINGS[:3] if ending == choice.finish_reason), "other")
    return outcome.interruption
