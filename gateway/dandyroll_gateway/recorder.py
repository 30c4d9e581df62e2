"""Judge each choice of an outcome, and hand its record to the ledger, the metrics and the health monitor."""

import asyncio
import logging
from collections.abc import Callable
from functools import lru_cache, partial
from typing import cast

import aiohttp
import msgspec
import numpy as np

from dandyroll_engine.carrier import Generation, summarise
from dandyroll_engine.carrier.raw_logprobs import sampled_logprobs
from dandyroll_engine.summary import Summary
from dandyroll_engine.watermark import Watermark
from dandyroll_gateway.backends.backend import Backend
from dandyroll_gateway.ledger.fingerprints import fingerprint_words
from dandyroll_gateway.ledger.key_history import key_fingerprint
from dandyroll_gateway.ledger.record import ENDINGS, Api, Ending, Facts, Status, encode, encode_labels, field_of
from dandyroll_gateway.ledger.store import Entry, served_member
from dandyroll_gateway.ledger.writer import Writer
from dandyroll_gateway.outcome import Outcome, Record
from dandyroll_gateway.telemetry import Metrics
from dandyroll_gateway.wire.tokens import NO_VALUE, Choice
from dandyroll_policies.config import Caller
from dandyroll_policies.decision import Warnings

log = logging.getLogger(__name__)

_DELAY, _BATCH_TOKENS = 0.02, 16_000
"""A batch is judged after this delay or at this size. A larger outcome goes to a thread, so that no stream waits."""
_TOKENS_OF_A_CHOICE = 100
"""The fixed cost of judging a choice, in tokens."""
_TOKENIZE_TIMEOUT = 5.0
_NO_MARK = Watermark(key="none", scheme="gumbel")
"""Stands in where the policy is off, so that the record still says how much entropy there was."""
_served_member = lru_cache(maxsize=4096)(served_member)


class Recorder:
    """Makes records in batches, a moment after their replies."""

    def __init__(self, writer: Writer, metrics: Metrics, session: aiohttp.ClientSession) -> None:
        self._writer, self._metrics, self._session = writer, metrics, session
        self._batch: list[tuple[Outcome, Backend]] = []
        self._tokens = 0
        self._in_threads: set[asyncio.Future[list[Record]]] = set()
        self._tokenizing: set[asyncio.Task[None]] = set()

    def add(self, outcome: Outcome, backend: Backend) -> None:
        if (decision := outcome.decision).warnings:
            fields = {"id": outcome.id, "tenant": outcome.caller.name, "watermark": decision.state}
            log.warning("served with a warning", extra={"fields": fields | {"warnings": decision.warnings.labels}})
        if not outcome.has_ids and decision.state == "on" and all(choice.text for choice in outcome.choices):
            self._tokenizing.add(task := asyncio.create_task(self._add_with_ids(outcome, backend)))
            task.add_done_callback(self._tokenizing.discard)
        else:
            self._add(outcome, backend)

    async def _add_with_ids(self, outcome: Outcome, backend: Backend) -> None:
        try:
            self._add(await _retokenized(self._session, backend, outcome), backend)
        except Exception:
            self.lose(outcome.id, outcome.caller, len(outcome.choices))

    def _add(self, outcome: Outcome, backend: Backend) -> None:
        loop, tokens = asyncio.get_running_loop(), outcome.tokens_seen + _TOKENS_OF_A_CHOICE * len(outcome.choices)
        if tokens > _BATCH_TOKENS:
            self._in_threads.add(future := loop.run_in_executor(None, records_of, outcome))
            future.add_done_callback(self._in_threads.discard)
            future.add_done_callback(lambda done: self._publish(outcome, backend, self._made(outcome, done.result)))
            return
        if not self._batch:
            loop.call_later(_DELAY, self._flush)
        elif self._tokens <= _BATCH_TOKENS < self._tokens + tokens:
            loop.call_soon(self._flush)
        self._batch.append((outcome, backend))
        self._tokens += tokens

    async def close(self) -> None:
        await asyncio.gather(*self._tokenizing)
        self._flush()
        await asyncio.gather(*self._in_threads, return_exceptions=True)

    def _flush(self) -> None:
        batch, self._batch, self._tokens = self._batch, [], 0
        made = [self._made(outcome, partial(records_of, outcome)) for outcome, _ in batch]
        for (outcome, backend), records in zip(batch, made, strict=True):
            self._publish(outcome, backend, records)

    def _made(self, outcome: Outcome, make: Callable[[], list[Record]]) -> list[Record]:
        try:
            return make()
        except Exception:
            self.lose(outcome.id, outcome.caller, len(outcome.choices))
            return []

    def _publish(self, outcome: Outcome, backend: Backend, records: list[Record]) -> None:
        self._writer.add([record.entry for record in records])
        try:
            _inform_monitor(backend, outcome, records)
            self._metrics.count_outcome(outcome, records)
        except Exception:  # the other outcomes of the batch must still be recorded
            log.exception("a record could not be counted", extra={"fields": {"id": outcome.id}})

    def lose(self, request_id: str, caller: Caller, count: int) -> None:
        """Count records as lost. Call this while handling the exception that was the cause."""
        log.exception("a record could not be made", extra={"fields": {"id": request_id}})
        self._writer.lose(caller.name, count)


def _inform_monitor(backend: Backend, outcome: Outcome, records: list[Record]) -> None:
    """Pass on what the records say about whether the backend still marks."""
    if not (mark := outcome.decision.mark) or outcome.decision.state != "on":
        return
    for record in records:
        if record.mark is mark and outcome.has_ids:
            backend.observe(mark, record.summary, skewed=record.facts.entropy == "skewed")
        elif record.facts.ending != "client_left":  # another key's mark, or tokens that could not be tested
            backend.suspect(mark.key)
        if record.facts.status == "missing":
            fields = {"id": outcome.id, "tenant": outcome.caller.name, "backend": backend.name, "key": mark.key}
            log.error("a response lacks its mark", extra={"fields": fields})


def records_of(outcome: Outcome) -> list[Record]:
    """Judge each choice and encode its record. No I/O."""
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
    return Record(facts, summary, mark, workload, entry)


def _as_sampled(outcome: Outcome, choice: Choice) -> Generation:
    """The choice with the log-probabilities of the distribution that it was really drawn from."""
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


class _Tokenized(msgspec.Struct):
    tokens: list[int]


async def _retokenized(session: aiohttp.ClientSession, backend: Backend, outcome: Outcome) -> Outcome:
    """Have the backend tokenize the answers of a reply that came without ids. Unchanged if it will not."""

    async def of(choice: Choice) -> Choice:
        fields = {"model": outcome.model, "prompt": choice.text, "add_special_tokens": False}
        target, headers = backend.target("/tokenize"), backend.access.headers
        async with session.post(
            target.url, json=fields, headers=headers, ssl=target.ssl, allow_redirects=False
        ) as response:
            tokens = msgspec.json.decode(await response.read(), type=_Tokenized).tokens
        bounds = 0, choice.answer_end and len(tokens), 0
        return Choice(
            tokens, [NO_VALUE] * len(tokens), (), (), *bounds, choice.text, choice.all_text, choice.finish_reason
        )

    if session.closed:
        return outcome
    try:
        async with asyncio.timeout(_TOKENIZE_TIMEOUT):
            return msgspec.structs.replace(
                outcome, choices=tuple([await of(each) for each in outcome.choices]), has_ids=True
            )
    except (TimeoutError, aiohttp.ClientError, msgspec.DecodeError):
        return outcome
