"""One trial: a prompt is sent under one policy, and the reply is scored.

The gateway's own code builds the request and judges the reply. Nothing is recorded, and no rate limit is used.
"""

import asyncio
import time
from contextlib import suppress
from typing import NamedTuple

import httpx
import msgspec
import numpy as np

from dandyroll_engine.detect import Candidate, Detector, Hints, Scorer
from dandyroll_engine.watermark import Watermark
from dandyroll_gateway.apis import APIS
from dandyroll_gateway.backends.backend import Backend
from dandyroll_gateway.backends.fleet import Fleet
from dandyroll_gateway.call import Plan, outcome_of
from dandyroll_gateway.compare import metrics
from dandyroll_gateway.compare.inputs import OFF, CompareError, Prompt, user_message
from dandyroll_gateway.ledger.records.record import new_request_id
from dandyroll_gateway.proxy.admission import read_call, refuse_if_unservable
from dandyroll_gateway.proxy.routing import Router
from dandyroll_gateway.recorder import records_of
from dandyroll_gateway.wire.errors import ApiError
from dandyroll_gateway.wire.filter import UNREADABLE
from dandyroll_gateway.wire.tokens import Choice
from dandyroll_policies.config import Caller, Config
from dandyroll_policies.decision import Decision
from dandyroll_policies.tenant import Policy

_TIMEOUT = httpx.Timeout(1800, connect=10)


class RefusedError(Exception):
    """The policy or the backend refuses this request, so a retry would not help."""


class TrialReply(NamedTuple):
    choice: Choice
    text: str
    """The visible answer or, if there is none, the reasoning and the tool arguments."""
    tokens: list[int]
    """Empty if the backend sent no token ids."""
    decision: Decision
    verified: bool


class ModelClient:
    """Sends requests straight to the backends, as the gateway would for this tenant."""

    def __init__(self, config: Config, tenant: str) -> None:
        self.config, self.fleet = config, Fleet()
        self.fleet.adopt(config)
        self._caller = Caller("compare", {tenant: config.tenants[tenant]}, True, False)
        self._http = {
            backend: httpx.AsyncClient(**backend.access.httpx_options, timeout=_TIMEOUT)
            for backend in self.fleet.backends
        }

    async def aclose(self) -> None:
        await asyncio.gather(self.fleet.close(), *(http.aclose() for http in self._http.values()))

    async def generate(self, model: str, prompt: Prompt, policy: Policy) -> TrialReply:
        try:
            api, data = APIS[prompt.path], msgspec.json.encode(prompt.body | {"model": model})
            call = read_call(api, data, new_request_id(), time.monotonic(), self.config, self._caller, None)
            refuse_if_unservable(call, can_record=True)
            backend, plan = await Router(self.fleet, call, policy).route_and_plan()
        except UnicodeEncodeError:
            raise RefusedError("it holds half of a surrogate pair, which is no text") from None
        except ApiError as error:
            raise (RefusedError if error.status < 500 else CompareError)(str(error)) from None
        assert plan is not None
        filter = plan.request.response_filter(plan.capture._replace(keeps_prompt=True, keeps_text=True))
        try:
            filter.whole(await self._post(backend, prompt.path, plan))
        except (*UNREADABLE, ApiError):
            raise CompareError(f"{backend.name} sent a reply that cannot be read") from None
        outcome = outcome_of(call, plan, backend, filter, "other")
        choice, verified = outcome.choices[0], records_of(outcome)[0].facts.status == "marked"
        tokens = list(choice.tokens) if outcome.has_ids else []
        return TrialReply(choice, choice.text or choice.all_text.strip(), tokens, plan.decision, verified)

    async def _post(self, backend: Backend, path: str, plan: Plan) -> bytes:
        """Return the reply's body. Errors omit the backend's own message, which may quote the prompt."""
        headers = plan.headers | {"Content-Type": "application/json"}
        backend.in_flight += 1
        try:
            response = await self._http[backend].post(path, content=msgspec.json.encode(plan.fields), headers=headers)
        except httpx.HTTPError as error:
            raise CompareError(f"{backend.name} did not answer ({type(error).__name__})") from None
        finally:
            backend.in_flight -= 1
        if not response.is_success:
            kind = RefusedError if response.status_code in (400, 404, 413, 422) else CompareError
            raise kind(f"{backend.name} answered {path} with status {response.status_code}")
        return response.content


class Options(NamedTuple):
    """How every trial is run. Its repr is hashed into the names in a journal, so renaming it discards old trials."""

    repeats: int
    alpha: float
    robustness: bool
    languages: tuple[str, str]
    """The replies' own language, and the one to translate through."""


class TrialRunner(NamedTuple):
    """Runs trials on one model."""

    client: ModelClient
    model: str
    tokenizer: str
    scorer: Scorer | None
    options: Options
    fallback: Watermark
    """The mark that an unmarked reply is tested for."""

    async def run(self, prompt: Prompt, policy: Policy) -> metrics.Scores:
        """Score the first reply; the repeats only give the variety."""
        requests = (self.client.generate(self.model, prompt, policy) for _ in range(self.options.repeats))
        reply, *repeats = await asyncio.gather(*requests)
        mark, sampling = reply.decision.mark or self.fallback, reply.decision.sampling
        margin = policy.tie_margin if policy.unmarkable == "near_ties" else None
        candidate = Candidate(mark, self.client.config.keys[mark.key], self.tokenizer, tie_margin=margin)

        scores = {"verified": float(reply.verified)} | await self._costs(prompt, reply, repeats)
        scores |= await self._found("found", reply.text, candidate)
        if self.scorer and reply.choice.prompt:
            hints = Hints(list(reply.choice.prompt), sampling)
            scores["found_prompt"] = await self._detect(reply.text, candidate, self.scorer, hints)
        if self.options.robustness and policy.watermark:
            scores |= await self._robustness(reply, candidate)
        if policy is OFF:  # what a higher temperature costs without any mark is the scale for a policy's cost
            scores["temperature"] = sampling.temperature
            if self.scorer and (higher := metrics.reference_temperature(sampling.temperature)) <= 2:
                hotter = prompt._replace(body=prompt.body | {"temperature": higher})
                scores |= await self._logprob("logprob_hotter", await self.client.generate(self.model, hotter, OFF))
        return scores

    async def _costs(self, prompt: Prompt, reply: TrialReply, repeats: list[TrialReply]) -> metrics.Scores:
        scores = {"refused": 0.0, "cut_off": float(reply.choice.finish_reason == "length")}
        if prompt.expected:
            scores["right"] = float(metrics.is_right(reply.text, prompt.expected))
        if reply.tokens:
            scores |= {"tokens": len(reply.tokens), "repetition": metrics.repetition(reply.tokens)}
        if reply.tokens and repeats:
            scores["variety"] = metrics.variety([each.choice.tokens for each in (reply, *repeats)])
        return scores | await self._logprob("logprob", reply)

    async def _logprob(self, name: str, reply: TrialReply) -> metrics.Scores:
        if not (self.scorer and reply.choice.prompt and reply.tokens):
            return {}
        reading = await asyncio.to_thread(self.scorer.read, list(reply.choice.prompt), np.array(reply.tokens))
        return {name: float(reading.logprobs.mean())}

    async def _robustness(self, reply: TrialReply, candidate: Candidate) -> metrics.Scores:
        text, scores = reply.text, {}
        if reply.decision.mark is None or reply.decision.sampling.greedy or not text:  # there is no mark to lose
            edited = dict.fromkeys(metrics.EDITS, "")
        else:
            edited = {"copied": metrics.copied(text), "cut": metrics.cut(text), "replaced": metrics.replaced(text)}
            edited["look_alikes"] = metrics.with_look_alikes(text)
            with suppress(RefusedError):  # the reply is too long to be rewritten
                for name, rewritten in (await self._rewritten(reply)).items():
                    edited[name], scores[f"{name}_kept"] = rewritten, metrics.wording_kept(text, rewritten)
        for name, changed in edited.items():
            scores |= await self._found(name, changed, candidate)
        return scores

    async def _rewritten(self, reply: TrialReply) -> dict[str, str]:
        """Have the model paraphrase the reply, and translate it there and back, greedy and unmarked."""
        limit, (own, other) = 3 * len(reply.choice.tokens) // 2 + 16, self.options.languages

        async def ask(request: str) -> str:
            return (await self.client.generate(self.model, user_message("", request).with_defaults(limit, 0), OFF)).text

        paraphrased, there = await asyncio.gather(
            ask(metrics.PARAPHRASE.format(reply.text)), ask(metrics.TRANSLATION.format(reply.text, language=other))
        )
        return {"paraphrased": paraphrased, "translated": await ask(metrics.TRANSLATION.format(there, language=own))}

    async def _found(self, name: str, text: str, candidate: Candidate) -> metrics.Scores:
        """Test the text alone, and then with the scorer if there is one."""
        scores = {name: await self._detect(text, candidate, None, Hints())}
        if self.scorer:
            scores[f"{name}_scorer"] = await self._detect(text, candidate, self.scorer, Hints())
        return scores

    async def _detect(self, text: str, candidate: Candidate, scorer: Scorer | None, hints: Hints) -> float:
        if not text.strip():
            return 0.0
        detector = Detector([candidate], scorer=scorer, alpha=self.options.alpha)
        return float((await asyncio.to_thread(detector.detect, text, hints)).verdict == "watermarked")
