"""Every prompt under every policy."""

import asyncio
import dataclasses
from collections import Counter, defaultdict
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import msgspec

from dandyroll_engine.detect import DetectionError, Scorer
from dandyroll_gateway.backends.fleet import Fleet
from dandyroll_gateway.compare.asking import RefusedError, asker_for
from dandyroll_gateway.compare.journal import Journal, Trial, name_of
from dandyroll_gateway.compare.measures import Estimate, estimates
from dandyroll_gateway.compare.prompts import CompareError, Prompt
from dandyroll_gateway.compare.trial import Method, Trials
from dandyroll_gateway.compare.variants import UNMARKED, Variant, policies_to_compare
from dandyroll_gateway.ledger.key_history import key_fingerprint
from dandyroll_gateway.vllm.scorer import scorers_at
from dandyroll_policies.config import Config
from dandyroll_policies.tenant import Policy, Tenant


class Column(msgspec.Struct):
    name: str
    policy: dict[str, Any]
    measures: dict[str, Estimate]


class Comparison(msgspec.Struct):
    tenant: str
    model: str
    prompts: int
    repeats: int
    alpha: float
    policies: list[Column]
    notes: list[str]


@dataclasses.dataclass
class Job:
    config: Config
    tenant: str
    model: str | None
    prompts: Sequence[Prompt]
    variants: Sequence[Variant]
    method: Method
    concurrency: int


async def compare(job: Job, journal: Journal, progress: Callable[[int, int], None]) -> Comparison:
    """`progress` is told how many trials are done, of how many."""
    config = _with_only_the_keys_needed(job)
    async with asker_for(config, job.tenant) as asker:
        fleet, tenant = asker.fleet, config.tenants[job.tenant]
        model = _model(job, fleet, tenant)
        policies = policies_to_compare(tenant.policy_for(model, fleet.aliases(model)), job.variants)
        _check_that_backends_apply(policies, fleet, model)
        if not (sought := next((policy.watermark for policy in policies.values() if policy.watermark), None)):
            raise CompareError("the present policy is off, so there is nothing to compare without a --variant key=ID")

        backend = fleet.serving(model)[0]
        scorer, notes = await asyncio.to_thread(_scorer, config, backend.settings.url, model)
        trials = Trials(asker, model, backend.tokenizer(model), scorer, job.method)
        work = {}
        for title, policy in policies.items():
            mark, seen = policy.watermark or sought, Counter[str]()
            key = key_fingerprint(mark.key, config.keys[mark.key])
            shared = backend.weights(model), scorer is None, job.method, _settings(policy), mark, key
            for number, prompt in enumerate(job.prompts):
                seen[name := name_of(shared, prompt.path, prompt.body, prompt.expected)] += 1
                work[number, title] = f"{name}-{seen[name]}", prompt, policy

        # Prompt by prompt, so that the backend has each one cached for all the policies.
        by_name = {work[place][0]: work[place][1:] for place in sorted(work)}
        waiting = [name for name in reversed(by_name) if name not in journal.trials]
        done = len(by_name) - len(waiting)

        async def take_turns() -> None:
            nonlocal done
            while waiting:
                name = waiting.pop()
                try:
                    journal.add(Trial(name, await trials.run(*by_name[name], sought)))
                except RefusedError as error:
                    journal.add(Trial(name, {"refused": 1.0}, str(error)))
                progress(done := done + 1, len(by_name))

        progress(done, len(by_name))
        try:
            async with asyncio.TaskGroup() as group:
                for _ in range(job.concurrency):
                    group.create_task(take_turns())
        except* (CompareError, DetectionError) as errors:
            message = f"{errors.exceptions[0]}. {done} of {len(by_name)} trials are done; run again to resume."
            raise CompareError(message.replace("..", ".")) from None

    results = {title: [journal.trials[work[n, title][0]] for n in range(len(job.prompts))] for title in policies}
    if all(trial.refusal for trial in results[UNMARKED]):
        raise CompareError(f"every prompt was refused; {job.prompts[0].where}: {results[UNMARKED][0].refusal}")
    measured = estimates({title: [trial.values for trial in own] for title, own in results.items()})
    columns = [Column(title, _settings(policy), measured[title]) for title, policy in policies.items()]
    notes += _refusals(job.prompts, results)
    return Comparison(job.tenant, model, len(job.prompts), job.method.repeats, job.method.alpha, columns, notes)


def _with_only_the_keys_needed(job: Job) -> Config:
    """A plugin is probed for the key of each tenant in the config."""
    if job.tenant not in job.config.tenants:
        raise CompareError(f"there is no tenant {job.tenant}; `dandyroll tenants list` names them")
    tenants = {job.tenant: job.config.tenants[job.tenant]}
    for key in (variant["key"] for variant in job.variants if "key" in variant):
        if key not in job.config.keys:
            raise CompareError("a variant names a key that is not in keys/")
        tenants[f"with {key}"] = Tenant.model_validate({"watermark": {"key": key}})
    return dataclasses.replace(job.config, tenants=tenants)


def _model(job: Job, fleet: Fleet, tenant: Tenant) -> str:
    generating = (name for backend in fleet.backends if backend.up and backend.traits for name in backend.models)
    if not (offered := sorted(set(filter(tenant.allows, generating)))):
        raise CompareError("no backend serves this tenant a model; `dandyroll check` shows why")
    named = {job.model} if job.model else {prompt.model for prompt in job.prompts if prompt.model} or set(offered)
    if len(named) > 1 or not named.issubset(offered):
        raise CompareError(f"choose one model for all the prompts with --model: {', '.join(offered)}")
    return named.pop()


def _check_that_backends_apply(policies: Mapping[str, Policy], fleet: Fleet, model: str) -> None:
    for title, policy in policies.items():
        if not fleet.choose(model, policy.marks or (None,), b""):
            raise CompareError(
                f"no backend for {model} can serve `{title}`. Stock vLLM applies only the mark that it was started "
                "with, and the plugin any; `dandyroll check` shows what each backend does."
            )


def _scorer(config: Config, url: str, model: str) -> tuple[Scorer | None, list[str]]:
    try:
        scorer = scorers_at(url, config)[model]
        scorer.read_window([0], [0])
    except DetectionError as error:
        return None, [f"There are no figures that need a scorer: {error}."]
    return scorer, []


def _settings(policy: Policy) -> dict[str, Any]:
    mark = msgspec.json.decode(policy.watermark.to_json()) if policy.watermark else "off"
    return policy.model_dump(include=set(Policy.model_fields)) | {"watermark": mark}


def _refusals(prompts: Sequence[Prompt], results: Mapping[str, Sequence[Trial]]) -> list[str]:
    """What several policies have in common is said once."""
    notes = defaultdict(list)
    for title, trials in results.items():
        if refused := [
            f"{it.where}: {trial.refusal}" for it, trial in zip(prompts, trials, strict=True) if trial.refusal
        ]:
            notes[f"{len(refused)} of {len(prompts)} prompts were refused. The first, {refused[0]}"].append(
                f"`{title}`"
            )
    return [
        f"Under {'every policy' if len(titles) == len(results) else ' and '.join(titles)}, {note}"
        for note, titles in notes.items()
    ]
