"""Judge each choice of an outcome, and hand its record to the ledger, the metrics and the health monitor."""

import asyncio
import logging
from functools import lru_cache, partial
from typing import cast

import aiohttp
import msgspec
import numpy as np

from dandyroll_engine.carrier import Generation, summarise
from dandyroll_engine.carrier.raw_logprobs import sampled_logprobs
from dandyroll_engine.summary import Summary
from dandyroll_engine.watermark import Watermark
from dandyroll_gateway.call import Call, NewRecord, Outcome
from dandyroll_gateway.identity import pseudonym
from dandyroll_gateway.ledger.records.record import Api, Ending, Facts, Status, encode, encode_labels, field_of
from dandyroll_gateway.ledger.storage.fingerprints import fingerprint_words
from dandyroll_gateway.ledger.storage.key_history import key_fingerprint
from dandyroll_gateway.ledger.storage.store import Entry, served_member
from dandyroll_gateway.ledger.writing.writer import Writer
from dandyroll_gateway.telemetry import Metrics
from dandyroll_gateway.wire.tokens import Choice
from dandyroll_policies.decision import Decision, Warnings

log = logging.getLogger(__name__)

_DELAY, _BATCH_TOKENS = 0.02, 16_000
"""A batch is judged after this delay or at this size. A larger outcome goes to a thread, so that no stream waits."""
_TOKENS_OF_A_CHOICE = 100
"""The fixed cost of judging a choice, in tokens."""
_TOKENIZE_TIMEOUT = 5.0
_NO_MARK = Watermark(key="none", scheme="gumbel")
"""Stands in where the policy is off, so that the record still says how much entropy there was."""
_FINISHES: dict[str, Ending] = {"stop": "stop", "length": "length", "tool_calls": "tool_calls"}
_served_member = lru_cache(maxsize=4096)(served_member)


class Recorder:
    """Makes records in batches, a moment after their replies."""

    def __init__(self, writer: Writer, metrics: Metrics, session: aiohttp.ClientSession) -> None:
        self._writer, self._metrics, self._session = writer, metrics, session
        self._batch: list[Outcome] = []
        self._tokens = 0
        self._unbatched: set[asyncio.Task[None]] = set()

    def add(self, outcome: Outcome) -> None:
        loop, decision = asyncio.get_running_loop(), outcome.plan.decision
        if decision.warnings:
            fields = {"id": outcome.call.id, "tenant": outcome.call.caller.name, "watermark": decision.state}
            log.warning("served with a warning", extra={"fields": fields | {"warnings": decision.warnings.labels}})
        needs_ids = not outcome.has_ids and decision.state == "on" and all(choice.text for choice in outcome.choices)
        tokens = outcome.tokens_seen + _TOKENS_OF_A_CHOICE * len(outcome.choices)
        if needs_ids or tokens > _BATCH_TOKENS:
            self._unbatched.add(task := loop.create_task(self._record_unbatched(outcome, needs_ids)))
            task.add_done_callback(self._unbatched.discard)
            return
        if not self._batch:
            loop.call_later(_DELAY, self._flush)
        elif self._tokens <= _BATCH_TOKENS < self._tokens + tokens:
            loop.call_soon(self._flush)
        self._batch.append(outcome)
        self._tokens += tokens

    def lose(self, call: Call, count: int) -> None:
        """Count records as lost. Call this while handling the exception that was the cause."""
        log.exception("a record could not be made", extra={"fields": {"id": call.id}})
        self._writer.lose(call.caller.name, count)

    async def close(self) -> None:
        await asyncio.gather(*self._unbatched)
        self._flush()

    async def _record_unbatched(self, outcome: Outcome, needs_ids: bool) -> None:
        try:
            if needs_ids:
                outcome = await _retokenized(self._session, outcome)
            self._publish(outcome, await asyncio.to_thread(records_of, outcome))
        except Exception:
            self.lose(outcome.call, len(outcome.choices))

    def _flush(self) -> None:
        batch, self._batch, self._tokens, made = self._batch, [], 0, []
        for outcome in batch:
            try:
                made.append((outcome, records_of(outcome)))
            except Exception:
                self.lose(outcome.call, len(outcome.choices))
        for outcome, records in made:
            self._publish(outcome, records)

    def _publish(self, outcome: Outcome, records: list[NewRecord]) -> None:
        self._writer.add([record.entry for record in records])
        try:
            _inform_monitor(outcome, records)
            self._metrics.count_outcome(outcome, records)
        except Exception:  # the other outcomes of the batch must still be recorded
            log.exception("a record could not be counted", extra={"fields": {"id": outcome.call.id}})


def _inform_monitor(outcome: Outcome, records: list[NewRecord]) -> None:
    """Pass on what the records say about whether the backend still marks."""
    call, decision, backend = outcome.call, outcome.plan.decision, outcome.backend
    if not (mark := decision.mark) or decision.state != "on":
        return
    for record in records:
        if record.mark is mark and outcome.has_ids:
            backend.observe(mark, record.summary, skewed=record.facts.entropy == "skewed")
        elif record.facts.ending != "client_left":  # another key's mark, or tokens that could not be tested
            backend.suspect(mark.key)
        if record.facts.status == "missing":
            fields = {"id": call.id, "tenant": call.caller.name, "backend": backend.name, "key": mark.key}
            log.error("a response lacks its mark", extra={"fields": fields})


def records_of(outcome: Outcome) -> list[NewRecord]:
    """Judge each choice and encode its record. No I/O."""
    all_seen = outcome.has_ids and outcome.usage.completion_tokens == outcome.tokens_seen
    return [_record_of_choice(outcome, index, choice, all_seen) for index, choice in enumerate(outcome.choices)]


def _record_of_choice(outcome: Outcome, index: int, choice: Choice, all_seen: bool) -> NewRecord:
    call, plan, usage = outcome.call, outcome.plan, outcome.usage
    config, caller, name, tenant = call.config, call.caller, call.caller.name, call.caller.tenant
    generation = _as_sampled(choice, plan.decision)
    mark, summary, status = _judge(outcome, generation)
    all_known = sum(summary.histogram.tolist()) == len(generation.tokens)
    fingerprints = b""
    if tenant.served_match:
        fingerprints = fingerprint_words(config, name, choice.all_text, generation.logprobs, plan.tokenizer)
    facts = Facts(
        status=status,
        ending=_FINISHES.get(choice.finish_reason, "other") if choice.finish_reason else outcome.interruption,
        api=cast(Api, plan.request.api),
        entropy=plan.entropy,
        unmarkable=plan.policy.unmarkable,
        complete=all_seen and all_known and choice.finish_reason is not None,
        warnings=plan.decision.warnings,
        choices=len(outcome.choices),
        prompt_tokens=usage.prompt_tokens,
        completion_tokens=-1 if usage.completion_tokens is None else usage.completion_tokens,
        sampling=plan.decision.sampling,
        user=pseudonym(config, name, caller.user or plan.request.end_user or ""),
        fingerprinted=bool(fingerprints),
        missing_nats=-summary.log_ratio if status == "missing" else 0,
    )
    workload = call.workload or choice.workload
    labels = encode_labels(call.model, workload, outcome.backend.name, mark, caller.token_name)
    applied = mark if status != "bypassed" else None
    entry = Entry(
        name,
        field_of(call.id, index),
        encode(facts, summary, labels),
        tenant.retention,
        served=_served_member(name, call.model, plan.tokenizer, mark) if mark else None,
        fingerprints=fingerprints,
        key_fingerprint=key_fingerprint(applied.key, config.keys[applied.key]) if applied else None,
    )
    return NewRecord(facts, summary, mark, workload, entry)


def _as_sampled(choice: Choice, decision: Decision) -> Generation:
    """Return the choice with the log-probabilities of the distribution that it was really drawn from."""
    generation = choice.generation()
    if decision.sampling.greedy or (decision.state == "bypassed" and Warnings.BEAM_SEARCH in decision.warnings):
        return generation._replace(logprobs=np.zeros(len(generation.tokens)))
    if choice.alternatives:
        logprobs = sampled_logprobs(generation.logprobs, choice.alternatives_by_token(), decision.sampling)
        return generation._replace(logprobs=logprobs)
    return generation


def _judge(outcome: Outcome, generation: Generation) -> tuple[Watermark | None, Summary, Status]:
    """Return the mark that the text bears or was to bear, the figures under that mark, and the status."""
    plan, settings, mark = outcome.plan, outcome.backend.settings, outcome.plan.decision.mark
    if mark is None:
        return None, summarise(generation, _NO_MARK, 0), "off"

    def under(mark: Watermark) -> Summary:
        speculative = False if settings.plugin else settings.speculative
        return summarise(generation, mark, outcome.call.config.keys[mark.key], speculative=speculative)

    summary = under(mark)
    if not outcome.has_ids:
        summary.p_values[:] = 1
    if plan.decision.state == "bypassed":
        return mark, summary, "bypassed"
    if not outcome.has_ids:
        return mark, summary, "unchecked"
    if (finding := summary.finding) != "missing":
        return mark, summary, finding

    # During a rotation, a stock engine can come back under the tenant's other key before we are told.
    for other in plan.policy.marks:
        if other != mark and (found := under(other)).p_values[0].min() < 1e-5:
            return other, found, "marked"
    # Raw log-probabilities overstate the entropy that is left after a bias or a penalty.
    return mark, summary, "weak" if plan.entropy == "skewed" else "missing"


class _Tokenized(msgspec.Struct):
    tokens: list[int]


async def _retokenized(session: aiohttp.ClientSession, outcome: Outcome) -> Outcome:
    """Have the backend tokenize the answers of a reply that came without ids. Unchanged if it will not."""
    if session.closed:
        return outcome
    target, headers, choices = outcome.backend.target("/tokenize"), outcome.backend.access.headers, []
    post = partial(session.post, target.url, headers=headers, ssl=target.ssl, allow_redirects=False)
    try:
        async with asyncio.timeout(_TOKENIZE_TIMEOUT):
            for choice in outcome.choices:
                fields = {"model": outcome.call.model, "prompt": choice.text, "add_special_tokens": False}
                async with post(json=fields) as response:
                    tokens = msgspec.json.decode(await response.read(), type=_Tokenized).tokens
                choices.append(choice.with_answer_tokens(tokens))
    except (TimeoutError, aiohttp.ClientError, msgspec.DecodeError):
        return outcome
    return msgspec.structs.replace(outcome, choices=choices, has_ids=True)
