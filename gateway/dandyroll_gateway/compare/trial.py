"""One prompt under one policy: its reply, what is left of the mark after each edit, and what the mark cost."""

import asyncio
from typing import NamedTuple

from dandyroll_engine.detect import Candidate, Detector, Hints, Scorer
from dandyroll_engine.watermark import Watermark
from dandyroll_gateway.compare import edits, quality
from dandyroll_gateway.compare.asking import Asker, RefusedError, Reply
from dandyroll_gateway.compare.measures import EDITS, Values
from dandyroll_gateway.compare.prompts import Prompt, user_message
from dandyroll_gateway.compare.variants import OFF
from dandyroll_policies.tenant import Policy


class Method(NamedTuple):
    """How every trial is run."""

    repeats: int
    alpha: float
    robustness: bool
    languages: tuple[str, str]
    """The replies' own, and the one that they are translated into."""


class Trials(NamedTuple):
    asker: Asker
    model: str
    tokenizer: str
    scorer: Scorer | None
    method: Method

    async def run(self, prompt: Prompt, policy: Policy, sought: Watermark) -> Values:
        """`sought` is looked for in a reply that got no mark. All but variety is measured on the first reply."""
        replies = await asyncio.gather(
            *(self.asker.ask(self.model, prompt, policy) for _ in range(self.method.repeats))
        )
        reply, decision = replies[0], replies[0].decision
        mark = decision.mark or sought
        margin = policy.tie_margin if policy.unmarkable == "near_ties" else None
        candidate = Candidate(mark, self.asker.config.keys[mark.key], self.tokenizer, tie_margin=margin)
        values = {"refused": 0.0, "verified": float(reply.status == "marked")}
        values |= await asyncio.to_thread(self._cost, prompt, replies)
        values |= await asyncio.to_thread(self._found, "found", reply.text, candidate)
        if self.scorer and len(context := reply.choice.generation().prompt):
            hints = Hints(context.tolist(), decision.sampling)
            values["found_prompt"] = await asyncio.to_thread(self._finds, reply.text, candidate, self.scorer, hints)
        if self.method.robustness and policy.watermark:
            values |= await self._robustness(reply, candidate)
        return values

    def _cost(self, prompt: Prompt, replies: list[Reply]) -> Values:
        generation, values = replies[0].choice.generation(), {}
        if prompt.expected:
            values["right"] = float(quality.is_right(replies[0].text, prompt.expected))
        if not (replies[0].has_ids and len(generation.tokens)):
            return values
        values |= {"tokens": len(generation.tokens), "repetition": quality.repetition(generation.tokens.tolist())}
        if len(replies) > 1:
            values["variety"] = quality.variety([reply.choice.generation().tokens.tolist() for reply in replies])
        if self.scorer and len(generation.prompt):
            values["logprob"] = float(self.scorer.read(generation.prompt.tolist(), generation.tokens).logprobs.mean())
        return values

    async def _robustness(self, reply: Reply, candidate: Candidate) -> Values:
        text, values = reply.text, {}
        if reply.decision.mark is None or reply.decision.sampling.greedy or not text:  # there is no mark to lose
            edited = dict.fromkeys(EDITS, "")
        else:
            edited = {"copied": edits.copied(text), "cut": edits.cut(text), "replaced": edits.replaced(text)}
            edited["look_alikes"] = edits.with_look_alikes(text)
            for name, rewritten in (await self._rewritten(reply)).items():
                edited[name], values[f"{name}_kept"] = rewritten, quality.wording_kept(text, rewritten)
        for name, changed in edited.items():
            values |= await asyncio.to_thread(self._found, name, changed, candidate)
        return values

    async def _rewritten(self, reply: Reply) -> dict[str, str]:
        """By the model, greedy and unmarked. A reply too long for it to read and write again is left out."""
        limit, (own, other) = 3 * len(reply.choice.tokens) // 2 + 16, self.method.languages

        async def ask(request: str) -> str:
            return (await self.asker.ask(self.model, user_message("", request).with_defaults(limit, 0), OFF)).text

        try:
            paraphrased, there = await asyncio.gather(
                ask(edits.PARAPHRASE.format(reply.text)), ask(edits.TRANSLATION.format(reply.text, language=other))
            )
            return {"paraphrased": paraphrased, "translated": await ask(edits.TRANSLATION.format(there, language=own))}
        except RefusedError:
            return {}

    def _found(self, name: str, text: str, candidate: Candidate) -> Values:
        scorers = {name: None} | ({f"{name}_scorer": self.scorer} if self.scorer else {})
        return {measure: self._finds(text, candidate, scorer, Hints()) for measure, scorer in scorers.items()}

    def _finds(self, text: str, candidate: Candidate, scorer: Scorer | None, hints: Hints) -> float:
        detector = Detector([candidate], scorer=scorer, alpha=self.method.alpha)
        return float(bool(text.strip()) and detector.detect(text, hints).verdict == "watermarked")
