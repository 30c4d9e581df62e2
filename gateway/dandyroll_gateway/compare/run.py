"""Run every prompt under every policy. A journal of finished trials lets a run resume."""

import asyncio
import dataclasses
import hashlib
from collections import Counter, defaultdict
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import aclosing, suppress
from pathlib import Path
from typing import Any, NamedTuple

import msgspec

from dandyroll_engine.detect import DetectionError, Scorer
from dandyroll_gateway.backends.fleet import Fleet
from dandyroll_gateway.backends.scorer import scorers_at
from dandyroll_gateway.compare.inputs import UNMARKED, CompareError, Prompt, Variant, policies_to_compare
from dandyroll_gateway.compare.metrics import Scores
from dandyroll_gateway.compare.statistics import Estimate, Recommendation, estimates, recommend
from dandyroll_gateway.compare.trials import ModelClient, Options, RefusedError, TrialRunner
from dandyroll_gateway.ledger.storage.key_history import key_fingerprint
from dandyroll_policies.config import Config
from dandyroll_policies.tenant import Policy, Tenant

_FIRST_LINE = b'{"dandyroll_compare":1}\n'

Progress = Callable[[int, int], None]
"""Called with the number of trials that are done, and the total."""


class Trial(msgspec.Struct):
    name: str
    values: Scores
    refusal: str | None = None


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
    """The result of a run, as the JSON output has it."""

    tenant: str
    model: str
    prompts: int
    repeats: int
    alpha: float
    temperatures: list[float]
    """The temperatures at which the unmarked replies were sampled."""
    max_tokens: list[int]
    recommendation: Recommendation
    policies: list[PolicyResult]
    notes: list[str]


class Experiment(NamedTuple):
    """What the command was asked to compare."""

    config: Config
    tenant: str
    model: str | None
    prompts: Sequence[Prompt]
    variants: Sequence[Variant]
    options: Options
    concurrency: int
    journal: Journal


async def compare(job: Experiment, progress: Progress) -> Comparison:
    """Run the trials that the journal lacks, and sum up all of them."""
    config, prompts, options = _with_only_the_keys_needed(job), job.prompts, job.options
    async with aclosing(ModelClient(config, job.tenant)) as client:
        while not client.fleet.probed:
            await asyncio.sleep(0.05)
        model, policies = _model_and_policies(job, client.fleet)
        if not (marks := {title: policy.watermark for title, policy in policies.items() if policy.watermark}):
            raise CompareError("the present policy is off, so there is nothing to compare without a --variant key=ID")
        backend, first_mark = client.fleet.serving(model)[0], next(iter(marks.values()))
        scorer, notes = await asyncio.to_thread(_scorer, config, backend.settings.url, model)
        names = {}
        for title, policy in policies.items():
            mark = policy.watermark or first_mark
            key = key_fingerprint(mark.key, config.keys[mark.key])
            setup = backend.weights(model), scorer is None, options, _settings(policy), mark, key
            names[title] = list(_trial_names(setup, prompts))
        # Prompt by prompt, so that the backend has each one cached for all the policies.
        work = {names[title][n]: (prompt, policies[title]) for n, prompt in enumerate(prompts) for title in policies}
        runner = TrialRunner(client, model, backend.tokenizer(model), scorer, options, first_mark)
        await _run_trials(job, runner, work, progress)

    trials = {title: [job.journal.trials[name] for name in names[title]] for title in policies}
    if all(trial.refusal for trial in trials[UNMARKED]):
        raise CompareError(f"every prompt was refused; {prompts[0].where}: {trials[UNMARKED][0].refusal}")
    scores = {title: [trial.values for trial in trials[title]] for title in policies}
    results = [PolicyResult(title, _settings(policies[title]), own) for title, own in estimates(scores).items()]
    temperatures = sorted({trial["temperature"] for trial in scores[UNMARKED] if "temperature" in trial})
    max_tokens = sorted({prompt.max_tokens for prompt in prompts} - {0})
    return Comparison(
        job.tenant, model, len(prompts), options.repeats, options.alpha, temperatures, max_tokens,
        recommend(scores, list(marks)), results, notes + _refusals(prompts, trials),
    )  # fmt: skip


async def _run_trials(
    job: Experiment, runner: TrialRunner, work: dict[str, tuple[Prompt, Policy]], progress: Progress
) -> None:
    waiting = [name for name in reversed(work) if name not in job.journal.trials]
    progress(done := len(work) - len(waiting), len(work))

    async def work_through() -> None:
        nonlocal done
        while waiting:
            name = waiting.pop()
            try:
                job.journal.add(Trial(name, await runner.run(*work[name])))
            except RefusedError as error:
                job.journal.add(Trial(name, {"refused": 1.0}, str(error)))
            progress(done := done + 1, len(work))

    try:
        async with asyncio.TaskGroup() as group:
            for _ in range(job.concurrency):
                group.create_task(work_through())
    except* (CompareError, DetectionError) as errors:
        message = f"{errors.exceptions[0]}. {done} of {len(work)} trials are done; run again to resume."
        raise CompareError(message.replace("..", ".")) from None


def _trial_names(setup: object, prompts: Sequence[Prompt]) -> Iterator[str]:
    """Name each prompt's trial by a hash of all its inputs, and number the copies of a prompt."""
    copies = Counter[str]()
    for prompt in prompts:
        inputs = repr((setup, prompt.path, prompt.body, prompt.expected))
        copies[name := hashlib.sha256(inputs.encode(errors="replace")).hexdigest()[:32]] += 1
        yield f"{name}-{copies[name]}"


def _with_only_the_keys_needed(job: Experiment) -> Config:
    """Return a config with only the keys to compare, since a plugin is probed once for each key in it."""
    if job.tenant not in job.config.tenants:
        raise CompareError(f"there is no tenant {job.tenant}; `dandyroll tenants list` names them")
    tenants = {job.tenant: job.config.tenants[job.tenant]}
    for key in (variant["key"] for variant in job.variants if "key" in variant):
        if key not in job.config.keys:
            raise CompareError("a variant names a key that is not in keys/")
        tenants[f"with {key}"] = Tenant.model_validate({"watermark": {"key": key}})
    return dataclasses.replace(job.config, tenants=tenants)


def _model_and_policies(job: Experiment, fleet: Fleet) -> tuple[str, dict[str, Policy]]:
    """Return the chosen model, else the prompts' or the tenant's only one, with each variant's policy."""
    tenant = job.config.tenants[job.tenant]
    generating = (name for backend in fleet.backends if backend.up and backend.traits for name in backend.models)
    if not (offered := sorted(set(filter(tenant.allows, generating)))):
        raise CompareError("no backend serves this tenant a model; `dandyroll check` shows why")
    model, *others = [job.model] if job.model else {prompt.model for prompt in job.prompts if prompt.model} or offered
    if others or model not in offered:
        raise CompareError(f"choose one model for all the prompts with --model: {', '.join(offered)}")
    policies = policies_to_compare(tenant.policy_for(model, fleet.aliases(model)), job.variants)
    for title, policy in policies.items():
        if not fleet.choose(model, policy.marks or (None,), b""):
            raise CompareError(
                f"no backend for {model} can serve `{title}`. Stock vLLM applies only the mark that it was started "
                "with, and the plugin any; `dandyroll check` shows what each backend does."
            )
    return model, policies


def _scorer(config: Config, url: str, model: str) -> tuple[Scorer | None, list[str]]:
    """Return the backend as a scorer or, if it cannot score, a note that says why."""
    try:
        scorer = scorers_at(url, config)[model]
        scorer.read_window([0], [0])
    except DetectionError as error:
        return None, [f"There are no figures that need a scorer: {error}."]
    return scorer, []


def _settings(policy: Policy) -> dict[str, Any]:
    mark = msgspec.json.decode(policy.watermark.to_json()) if policy.watermark else "off"
    return policy.model_dump(include=set(Policy.model_fields)) | {"watermark": mark}


def _refusals(prompts: Sequence[Prompt], trials: Mapping[str, Sequence[Trial]]) -> list[str]:
    """Return one note for each distinct refusal, naming the policies under which it came."""
    titles_by_note = defaultdict(list)
    for title, own in trials.items():
        pairs = zip(prompts, own, strict=True)
        if refused := [f"{prompt.where}: {trial.refusal}" for prompt, trial in pairs if trial.refusal]:
            note = f"{len(refused)} of {len(prompts)} prompts were refused. The first, {refused[0]}"
            titles_by_note[note].append(f"`{title}`")
    return [
        f"Under {'every policy' if len(titles) == len(trials) else ' and '.join(titles)}, {note}"
        for note, titles in titles_by_note.items()
    ]
