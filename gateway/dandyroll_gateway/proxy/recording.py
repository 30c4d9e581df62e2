"""A finished exchange becomes its records, once the client has its reply."""

import logging
import time
from collections.abc import Generator
from contextlib import suppress
from dataclasses import dataclass
from functools import lru_cache
from typing import Any

import numpy as np

from dandyroll_engine.carrier import Generation, summarise
from dandyroll_engine.carrier.raw_logprobs import sampled_logprobs
from dandyroll_engine.summary import Summary
from dandyroll_engine.watermark import Watermark
from dandyroll_gateway.backends.backend import Backend
from dandyroll_gateway.ledger.fingerprints import fingerprints
from dandyroll_gateway.ledger.record import ENDINGS, Ending, Entropy, Facts, Status, encode, encode_labels, field_of
from dandyroll_gateway.ledger.store import Entry, served_member
from dandyroll_gateway.proxy.call import Call
from dandyroll_gateway.proxy.deferred import Job
from dandyroll_gateway.wire.tap import UNREADABLE, Tap
from dandyroll_gateway.wire.track import Track
from dandyroll_policies.decision import Decision
from dandyroll_policies.reasons import Reason

log = logging.getLogger(__name__)

_NO_MARK = Watermark(key="none", scheme="gumbel")
"""Stands in where the policy is off, so that the record still says how much entropy there was."""

_served_member = lru_cache(maxsize=4096)(served_member)


@dataclass(slots=True)
class Exchange:
    call: Call[Any]
    backend: Backend
    decision: Decision
    entropy: Entropy
    tap: Tap
    first_chunk_at: float | None = None
    finished_at: float = 0

    def finish(self) -> None:
        tap = self.tap
        self.finished_at = time.monotonic()
        with suppress(*UNREADABLE):  # then the record says that it is incomplete
            tap.settle()
        prompt = tap.usage.prompt_tokens
        if prompt < 0:
            prompt = self.call.estimated_prompt_tokens
        self.call.used_tokens = prompt + (tap.usage.completion_tokens or self.tokens_seen)
        self.call.gateway.traces.describe(self)

    @property
    def tokens_seen(self) -> int:
        return sum(len(track.tokens) for track in self.tap.tracks.values())


def record(exchange: Exchange) -> Job:
    """Each `yield`, here and in `_entry`, lets the other records of a batch catch up."""
    call, tap = exchange.call, exchange.tap
    choices = max(call.choices, min(max(tap.tracks, default=0) + 1, call.config.settings.limits.choices))
    all_seen = tap.identified and tap.usage.completion_tokens == exchange.tokens_seen
    entries = []
    for choice in range(choices):
        entries.append((yield from _entry(exchange, choice, choices, all_seen)))
    call.gateway.writer.add(entries)
    yield
    call.gateway.metrics.count_exchange(exchange)


def _entry(exchange: Exchange, choice: int, choices: int, all_seen: bool) -> Generator[None, None, Entry]:
    call, backend, decision, tap = exchange.call, exchange.backend, exchange.decision, exchange.tap
    caller, track = call.caller, tap.tracks[choice]
    generation = _as_sampled(exchange, track)
    yield
    mark, summary, status = _judge(exchange, generation)
    yield
    if status == "missing" and decision.mark:
        fields = {"id": call.id, "tenant": caller.name, "backend": backend.name, "key": decision.mark.key}
        log.error("a response lacks its mark", extra={"fields": fields})

    ending = _ending(exchange, track)
    facts = Facts(
        status=status,
        ending=ending,
        api=call.ask.api,
        entropy=exchange.entropy,
        unmarkable=caller.tenant.policy_for(call.model).unmarkable,
        complete=all_seen and track.finish_reason is not None and sum(summary.histogram.tolist()) == len(track.tokens),
        reasons=decision.reasons,
        choices=choices,
        prompt_tokens=tap.usage.prompt_tokens,
        completion_tokens=-1 if tap.usage.completion_tokens is None else tap.usage.completion_tokens,
        sampling=decision.sampling,
    )
    yield
    call.gateway.metrics.count_choice(caller.name, call.model, backend.name, facts, summary)
    yield
    labels = encode_labels(call.model, call.workload or track.workload, backend.name, mark)
    tokenizer = backend.tokenizer(call.model)
    matchable = caller.tenant.served_match and tap.identified
    return Entry(
        caller.name,
        field_of(call.id, choice),
        encode(facts, summary, labels),
        caller.tenant.retention,
        served=_served_member(caller.name, call.model, tokenizer, mark) if mark else None,
        fingerprints=fingerprints(call.config, caller.name, generation, tokenizer) if matchable else b"",
    )


def _as_sampled(exchange: Exchange, track: Track) -> Generation:
    generation, decision = track.generation(), exchange.decision
    if decision.sampling.greedy or (decision.state == "bypassed" and Reason.BEAM_SEARCH in decision.reasons):
        return generation._replace(logprobs=np.zeros(len(generation.tokens)))
    if exchange.tap.needs.alternatives:
        alternatives = track.alternatives_by_token()
        return generation._replace(logprobs=sampled_logprobs(generation.logprobs, alternatives, decision.sampling))
    return generation


def _judge(exchange: Exchange, generation: Generation) -> tuple[Watermark | None, Summary, Status]:
    """The mark that the text bears, or was to bear; the figures under it; and the status."""
    call, decision, mark = exchange.call, exchange.decision, exchange.decision.mark
    if mark is None:
        return None, summarise(generation, _NO_MARK, 0), "off"

    def under(mark: Watermark) -> Summary:
        settings = exchange.backend.settings
        speculative = False if settings.plugin else settings.speculative
        return summarise(generation, mark, call.config.keys[mark.key], speculative=speculative)

    summary = under(mark)
    if not exchange.tap.identified:
        summary.p_values[:] = 1
        return mark, summary, "bypassed" if decision.state == "bypassed" else "weak"
    if decision.state == "bypassed":
        return mark, summary, "bypassed"
    finding = summary.finding
    exchange.backend.observe(mark, summary)
    if finding != "missing":
        return mark, summary, finding

    # During a rotation, a stock engine can come back under the tenant's other key before we are told.
    for other in call.caller.tenant.policy_for(call.model).marks:
        if other != mark and (found := under(other)).p_values[0].min() < 1e-5:
            return other, found, "marked"
    # Raw log-probabilities overstate the entropy that is left after a bias or a penalty.
    return mark, summary, "weak" if exchange.entropy == "skewed" else "missing"


def _ending(exchange: Exchange, track: Track) -> Ending:
    if track.finish_reason:
        return next((ending for ending in ENDINGS[:3] if ending == track.finish_reason), "other")
    if exchange.call.gateway.session.closed:
        return "gateway_stopped"
    return "backend_failed" if exchange.tap.failed or exchange.tap.ended else "client_left"
