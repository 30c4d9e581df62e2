"""Run every prompt under every policy. A journal of finished trials lets a run resume."""

import asyncio
import dataclasses
import hashlib
from collections import Counter, defaultdict
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any

import msgspec

from dandyroll_engine.detect import DetectionError, Scorer
from dandyroll_gateway.backends.fleet import Fleet
from dandyroll_gateway.backends.scorer import scorers_at
from dandyroll_gateway.compare.inputs import UNMARKED, CompareError, Prompt, Variant, policies_to_compare
from dandyroll_gateway.compare.measures import Estimate, Recommendation, Values, estimates, recommend
from dandyroll_gateway.compare.trials import Options, RefusedError, TrialRunner, open_client
from dandyroll_gateway.ledger.key_history import key_fingerprint
from dandyroll_policies.config import Config
from dandyroll_policies.tenant import Policy, Tenant

_FIRST_LINE = b'{"dandyroll_compare":1}\n'


class Trial(msgspec.Struct):
    name: str
    values: Values
    refusal: str | None = None


def _trial_name(*inputs: object) -> str:
    return hashlib.sha256(repr(inputs).encode(errors="replace")).hexdigest()[:32]


class Journal:
    """Finished trials on disk, each named by a hash of its inputs. It holds no text."""

    def __init__(self, path: Path, *, fresh: bool) -> None:
        stored = path.read_bytes() if path.exists() else b""
        if stored and not stored.startswith(_FIRST_LINE):
            raise CompareError(f"{path} is not a journal of `compare`; name another with --journal")
        if fresh or not stored:
            path.write_bytes(stored := _FIRST_LINE)
        self._path = path
        self.trials: dict[str, Trial] = {}
        for line in stored.splitlines():
            with suppress(msgspec.DecodeError):  # a run that was killed may have left half a line
                trial = msgspec.json.decode(line, type=Trial)
                self.trials[trial.name] = trial

    def add(self, trial: Trial) -> None:
        """Keep the trial. A refusal is not written to disk, since its cause may be fixed before the next run."""
        self.trials[trial.name] = trial
        if trial.refusal is None:
            with self._path.open("ab") as file:
                file.write(b"\n" + msgspec.json.encode(trial))


class PolicyResult(msgspec.Struct):
    name: str
    policy: dict[str, Any]
    measures: dict[str, Estimate]


class Comparison(msgspec.Struct):
    tenant: str
    model: str
    prompts: int
    repeats: int
    alpha: float
    temperatures: list[float]
    """Those at which the unmarked replies were sampled."""
    max_tokens: list[int]
    recommendation: Recommendation
    policies: list[PolicyResult]
    notes: list[str]


@dataclasses.dataclass
class Job:
    config: Config
    tenant: str
    model: str | None
    prompts: Sequence[Prompt]
    variants: Sequence[Variant]
    options: Options
    concurrency: int


async def compare(job: Job, journal: Journal, progress: Callable[[int, int], None]) -> Comparison:
    """Run the trials that the journal lacks, calling `progress(done, total)` after each."""
    config = _with_only_the_keys_needed(job)
    async with open_client(config, job.tenant) as client:
        fleet, tenant = client.fleet, config.tenants[job.tenant]
        model = _model(job, fleet, tenant)
        policies = policies_to_compare(tenant.policy_for(model, fleet.aliases(model)), job.variants)
        _check_that_backends_apply(policies, fleet, model)
        if not (sought := next((policy.watermark for policy in policies.values() if policy.watermark), None)):
            raise CompareError("the present policy is off, so there is nothing to compare without a --variant key=ID")

        backend = fleet.serving(model)[0]
        scorer, notes = await asyncio.to_thread(_scorer, config, backend.settings.url, model)
        runner = TrialRunner(client, model, backend.tokenizer(model), scorer, job.options)
        work = {}
        for title, policy in policies.items():
            mark, seen = policy.watermark or sought, Counter[str]()
            key = key_fingerprint(mark.key, config.keys[mark.key])
            shared = backend.weights(model), scorer is None, job.options, _settings(policy), mark, key
            for number, prompt in enumerate(job.prompts):
                seen[name := _trial_name(shared, prompt.path, prompt.body, prompt.expected)] += 1
                work[number, title] = f"{name}-{seen[name]}", prompt, policy

        # Prompt by prompt, so that the backend has each one cached for all the policies.
        by_name = {work[place][0]: work[place][1:] for place in sorted(work)}
        waiting = [name for name in reversed(by_name) if name not in journal.trials]
        done = len(by_name) - len(waiting)

        async def work_through() -> None:
            nonlocal done
            while waiting:
                name = waiting.pop()
                try:
                    journal.add(Trial(name, await runner.run(*by_name[name], sought)))
                except RefusedError as error:
                    journal.add(Trial(name, {"refused": 1.0}, str(error)))
                progress(done := done + 1, len(by_name))

        progress(done, len(by_name))
        try:
            async with asyncio.TaskGroup() as group:
                for _ in range(job.concurrency):
                    group.create_task(work_through())
        except* (CompareError, DetectionError) as errors:
            message = f"{errors.exceptions[0]}. {done} of {len(by_name)} trials are done; run again to resume."
            raise CompareError(message.replace("..", ".")) from None

    results = {title: [journal.trials[work[n, title][0]] for n in range(len(job.prompts))] for title in policies}
    if all(trial.refusal for trial in results[UNMARKED]):
        raise CompareError(f"every prompt was refused; {job.prompts[0].where}: {results[UNMARKED][0].refusal}")
    values = {title: [trial.values for trial in own] for title, own in results.items()}
    measured, marking = estimates(values), [title for title, policy in policies.items() if policy.watermark]
    columns = [PolicyResult(title, _settings(policy), measured[title]) for title, policy in policies.items()]
    notes += _refusals(job.prompts, results)
    temperatures = sorted({own["temperature"] for own in values[UNMARKED] if "temperature" in own})
    return Comparison(
        job.tenant, model, len(job.prompts), job.options.repeats, job.options.alpha, temperatures,
        sorted({prompt.max_tokens for prompt in job.prompts} - {0}), recommend(values, marking), columns, notes,
    )  # fmt: skip


def _with_only_the_keys_needed(job: Job) -> Config:
    """Return a config with only the keys to compare, since a plugin is probed once for each key in it."""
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
    """Return one note for each distinct refusal, naming the policies under which it came."""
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
