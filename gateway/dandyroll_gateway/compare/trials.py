"""One trial: a prompt is sent under one policy, and the reply is measured.

The request is built and the reply judged by the gateway's own code. Nothing is recorded, and no rate limit is used.
"""

import asyncio
import time
from collections.abc import AsyncIterator
from contextlib import AsyncExitStack, asynccontextmanager
from typing import NamedTuple

import httpx
import msgspec

from dandyroll_engine.detect import Candidate, Detector, Hints, Scorer
from dandyroll_engine.watermark import Watermark
from dandyroll_gateway.apis import APIS
from dandyroll_gateway.apis.request import GenerationRequest
from dandyroll_gateway.backends.backend import Backend
from dandyroll_gateway.backends.fleet import Fleet
from dandyroll_gateway.compare import replies
from dandyroll_gateway.compare.inputs import OFF, CompareError, Prompt, user_message
from dandyroll_gateway.compare.measures import EDITS, Values, reference_temperature
from dandyroll_gateway.ledger.record import Status, new_request_id
from dandyroll_gateway.proxy.admission import Call, read_request
from dandyroll_gateway.proxy.relay import outcome_of
from dandyroll_gateway.proxy.routing import Plan, plan_for, route
from dandyroll_gateway.recorder import records_of
from dandyroll_gateway.wire.errors import ApiError
from dandyroll_gateway.wire.filter import UNREADABLE
from dandyroll_gateway.wire.tokens import Choice
from dandyroll_policies.config import Caller, Config
from dandyroll_policies.decision import Decision
from dandyroll_policies.tenant import Policy

_SECONDS_FOR_A_REPLY = 1800


class RefusedError(Exception):
    """The policy or the backend refuses this request, so a retry would not help."""


class Reply(NamedTuple):
    choice: Choice
    status: Status
    decision: Decision
    has_ids: bool

    @property
    def text(self) -> str:
        """The visible answer or, if there is none, the reasoning and the tool arguments."""
        return self.choice.text or self.choice.all_text.strip()


class ModelClient:
    """Sends requests straight to the backends, as the gateway would for this tenant."""

    def __init__(self, config: Config, tenant: str, fleet: Fleet, clients: dict[Backend, httpx.AsyncClient]) -> None:
        self.config, self.fleet, self._clients = config, fleet, clients
        self._caller = Caller("compare", {tenant: config.tenants[tenant]}, True, False)

    async def generate(self, model: str, prompt: Prompt, policy: Policy) -> Reply:
        try:
            call, request = self._call(model, prompt)
            backend, mark = await route(self.fleet, call, policy, [])
            plan = plan_for(call, request, policy, backend, mark, [])
        except ApiError as error:
            raise (RefusedError if error.status < 500 else CompareError)(str(error)) from None
        plan = plan._replace(capture=plan.capture._replace(needs=plan.capture.needs._replace(prompt=True, text=True)))
        tap = request.response_filter(plan.capture)
        try:
            tap.whole(await self._post(backend, prompt.path, plan))
            tap.close()
        except (*UNREADABLE, ApiError):
            raise CompareError(f"{backend.name} sent a reply that cannot be read") from None
        outcome = outcome_of(call, plan, backend, tap, "other")
        return Reply(outcome.choices[0], records_of(outcome)[0].facts.status, plan.decision, tap.has_ids)

    def _call(self, model: str, prompt: Prompt) -> tuple[Call, GenerationRequest]:
        try:
            data = msgspec.json.encode(prompt.body | {"model": model})
        except UnicodeEncodeError:
            raise RefusedError("it holds half of a surrogate pair, which is no text") from None
        read = read_request(APIS[prompt.path], data, self._caller.name)
        call = Call(new_request_id(), time.monotonic(), self.config, self._caller, model, None, *read)
        request = call.request
        assert isinstance(request, GenerationRequest)
        request.check()
        return call, request

    async def _post(self, backend: Backend, path: str, plan: Plan) -> bytes:
        """Return the reply's body. Errors omit the backend's own message, which may quote the prompt."""
        headers = plan.headers | {"Content-Type": "application/json"}
        backend.in_flight += 1
        try:
            response = await self._clients[backend].post(
                path, content=msgspec.json.encode(plan.fields), headers=headers
            )
        except httpx.HTTPError as error:
            raise CompareError(f"{backend.name} did not answer ({type(error).__name__})") from None
        finally:
            backend.in_flight -= 1
        if not response.is_success:
            kind = RefusedError if response.status_code in (400, 404, 413, 422) else CompareError
            raise kind(f"{backend.name} answered {path} with status {response.status_code}")
        return response.content


@asynccontextmanager
async def open_client(config: Config, tenant: str) -> AsyncIterator[ModelClient]:
    """Wait until the backends are probed, and keep monitoring them while the client is in use."""
    fleet = Fleet()
    async with AsyncExitStack() as stack:
        fleet.adopt(config)
        stack.push_async_callback(fleet.close)
        timeout = httpx.Timeout(_SECONDS_FOR_A_REPLY, connect=10)
        clients = {
            backend: await stack.enter_async_context(httpx.AsyncClient(**backend.access.httpx_options, timeout=timeout))
            for backend in fleet.backends
        }
        while not fleet.probed:
            await asyncio.sleep(0.05)
        yield ModelClient(config, tenant, fleet, clients)


class Options(NamedTuple):
    """How every trial is run."""

    repeats: int
    alpha: float
    robustness: bool
    languages: tuple[str, str]
    """The replies' own, and the one that they are translated into."""


class TrialRunner(NamedTuple):
    client: ModelClient
    model: str
    tokenizer: str
    scorer: Scorer | None
    options: Options

    async def run(self, prompt: Prompt, policy: Policy, sought: Watermark) -> Values:
        """Measure the first reply; the repeats only give the variety. An unmarked reply is tested for `sought`."""
        repeats = await asyncio.gather(
            *(self.client.generate(self.model, prompt, policy) for _ in range(self.options.repeats))
        )
        reply, decision = repeats[0], repeats[0].decision
        mark = decision.mark or sought
        margin = policy.tie_margin if policy.unmarkable == "near_ties" else None
        candidate = Candidate(mark, self.client.config.keys[mark.key], self.tokenizer, tie_margin=margin)
        values = {"refused": 0.0, "verified": float(reply.status == "marked")}
        values["cut_off"] = float(reply.choice.finish_reason == "length")
        if policy is OFF:
            values |= await self._baseline(prompt, decision.sampling.temperature)
        values |= await asyncio.to_thread(self._cost, prompt, repeats)
        values |= await asyncio.to_thread(self._found, "found", reply.text, candidate)
        if self.scorer and len(context := reply.choice.generation().prompt):
            hints = Hints(context.tolist(), decision.sampling)
            values["found_prompt"] = await asyncio.to_thread(self._finds, reply.text, candidate, self.scorer, hints)
        if self.options.robustness and policy.watermark:
            values |= await self._robustness(reply, candidate)
        return values

    def _cost(self, prompt: Prompt, repeats: list[Reply]) -> Values:
        generation, values = repeats[0].choice.generation(), {}
        if prompt.expected:
            values["right"] = float(replies.is_right(repeats[0].text, prompt.expected))
        if not (repeats[0].has_ids and len(generation.tokens)):
            return values
        values |= {"tokens": len(generation.tokens), "repetition": replies.repetition(generation.tokens.tolist())}
        if len(repeats) > 1:
            values["variety"] = replies.variety([reply.choice.generation().tokens.tolist() for reply in repeats])
        return values | self._logprob("logprob", repeats[0])

    async def _baseline(self, prompt: Prompt, temperature: float) -> Values:
        """Measure what a higher temperature costs without any mark, as a scale for the cost of a policy."""
        values = {"temperature": temperature}
        if self.scorer and (higher := reference_temperature(temperature)) <= 2:
            hotter = prompt._replace(body=prompt.body | {"temperature": higher})
            reply = await self.client.generate(self.model, hotter, OFF)
            values |= await asyncio.to_thread(self._logprob, "logprob_hotter", reply)
        return values

    def _logprob(self, name: str, reply: Reply) -> Values:
        generation = reply.choice.generation()
        if not (self.scorer and reply.has_ids and len(generation.prompt) and len(generation.tokens)):
            return {}
        return {name: float(self.scorer.read(generation.prompt.tolist(), generation.tokens).logprobs.mean())}

    async def _robustness(self, reply: Reply, candidate: Candidate) -> Values:
        text, values = reply.text, {}
        if reply.decision.mark is None or reply.decision.sampling.greedy or not text:  # there is no mark to lose
            edited = dict.fromkeys(EDITS, "")
        else:
            edited = {"copied": replies.copied(text), "cut": replies.cut(text), "replaced": replies.replaced(text)}
            edited["look_alikes"] = replies.with_look_alikes(text)
            for name, rewritten in (await self._rewritten(reply)).items():
                edited[name], values[f"{name}_kept"] = rewritten, replies.wording_kept(text, rewritten)
        for name, changed in edited.items():
            values |= await asyncio.to_thread(self._found, name, changed, candidate)
        return values

    async def _rewritten(self, reply: Reply) -> dict[str, str]:
        """Have the model paraphrase and translate the reply, unmarked. Return nothing if it is too long for that."""
        limit, (own, other) = 3 * len(reply.choice.tokens) // 2 + 16, self.options.languages

        async def ask(request: str) -> str:
            return (await self.client.generate(self.model, user_message("", request).with_defaults(limit, 0), OFF)).text

        try:
            paraphrased, there = await asyncio.gather(
                ask(replies.PARAPHRASE.format(reply.text)), ask(replies.TRANSLATION.format(reply.text, language=other))
            )
            return {
                "paraphrased": paraphrased,
                "translated": await ask(replies.TRANSLATION.format(there, language=own)),
            }
        except RefusedError:
            return {}

    def _found(self, name: str, text: str, candidate: Candidate) -> Values:
        scorers = {name: None} | ({f"{name}_scorer": self.scorer} if self.scorer else {})
        return {measure: self._finds(text, candidate, scorer, Hints()) for measure, scorer in scorers.items()}

    def _finds(self, text: str, candidate: Candidate, scorer: Scorer | None, hints: Hints) -> float:
        detector = Detector([candidate], scorer=scorer, alpha=self.options.alpha)
        return float(bool(text.strip()) and detector.detect(text, hints).verdict == "watermarked")
