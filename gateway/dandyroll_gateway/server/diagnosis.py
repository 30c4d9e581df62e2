"""What `dandyroll check` finds, with the same probe that `serve` runs."""

import asyncio
from collections.abc import Iterator
from contextlib import suppress
from typing import Literal

from redis.exceptions import ResponseError

from dandyroll_gateway.backends.backend import Backend
from dandyroll_gateway.ledger.connection import FAILURES, connect, describe
from dandyroll_gateway.ledger.embedded import EmbeddedServerError, server_binary
from dandyroll_gateway.vllm.command_line import serve_line
from dandyroll_gateway.vllm.probe import ProbeError
from dandyroll_policies.config import Config

Line = tuple[Literal["ok", "note", "FAIL"], str]


def diagnose(config: Config) -> Iterator[Line]:
    for path in sorted((config.folder / "keys").glob("*.key")):
        if path.stat().st_mode & 0o004:
            yield "note", f"{path} can be read by every user; chmod 600 it"
    yield from _redis(config.settings.redis)
    yield from asyncio.run(_backends(config))


def _redis(url: str | None) -> Iterator[Line]:
    try:
        if url is None:
            yield "ok", f"redis: embedded, with {server_binary()}"
            return
        with connect(url, timeout=5) as client:
            client.ping()
            yield "ok", "redis: answers"
            with suppress(ResponseError):  # a restricted user may not ask
                if client.config_get("appendonly").get("appendonly") == "no":
                    yield "note", "redis: appendonly is off, so a crash loses the records since the last snapshot"
                if client.config_get("maxmemory-policy").get("maxmemory-policy", "noeviction") != "noeviction":
                    yield "note", "redis: when full it would evict records; set maxmemory-policy to noeviction"
    except (*FAILURES, EmbeddedServerError) as error:
        yield "FAIL", f"redis: {describe(error)}"


async def _backends(config: Config) -> list[Line]:
    backends = [Backend(config, settings) for settings in config.settings.backends]
    lines = await asyncio.gather(*(_backend(config, backend) for backend in backends))
    generating = [backend for backend in backends if not backend.embeds_only]
    return [*(line for found in lines for line in found), *_tenants(config, generating)]


async def _backend(config: Config, backend: Backend) -> list[Line]:
    settings, mark = backend.settings, backend.settings.watermark
    async with backend.prober.client:
        await backend.examine()
        model = next(iter(backend.models), "MODEL")
        problems = list(backend.problems.values())
        if mark and backend.up and mark.key in backend.problems:
            with suppress(ProbeError):
                found = await backend.prober.identify(model, mark, config.keys)
                problems.append(
                    f"it marks with {found.key} ({found.scheme}, context width {found.context_width})"
                    if found
                    else "it marks with none of the keys in this config"
                )
    if backend.embeds_only:
        return [("ok", f"{settings.url}: generates nothing; serves {', '.join(backend.models)}")]
    if problems or not backend.traits:
        line = serve_line(backend.tokenizer(model), config.folder / "keys", mark, plugin=settings.plugin)
        return [("FAIL", "\n".join([f"{settings.url}: {'; '.join(problems)}", "Start it with:", f"  {line}"]))]

    mode, defaults, _, unseen = backend.traits
    marks = f"marks with {', '.join(sorted(backend.verified))}" if backend.verified else "marks nothing"
    kind = "plugin" if settings.plugin else f"{mark.scheme}, context width {mark.context_width}" if mark else "off"
    lines: list[Line] = [("ok", f"{settings.url}: {marks} ({kind}); {mode}; serves {', '.join(backend.models)}")]
    if mode == "raw_logprobs":
        how = f"skewed where a request leaves {' or '.join(unseen)} to the model" if unseen else "estimated"
        lines.append(
            ("note", f"{settings.url}: entropy will be {how}; --logprobs-mode processed_logprobs makes it exact")
        )
    if defaults.greedy:
        lines.append(
            ("note", f"{settings.url}: the model's default is greedy, so requests that rely on it are unmarkable")
        )
    return lines


def _tenants(config: Config, backends: list[Backend]) -> Iterator[Line]:
    for name, tenant in config.tenants.items():
        offered = {model for backend in backends for model in backend.models if tenant.allows(model)}
        unserved = [
            model
            for model in sorted(offered)
            if not any(
                model in backend.models and backend.can_apply(mark)
                for backend in backends
                for mark in tenant.policy_for(model).marks or (None,)
            )
        ]
        if len(unserved) == len(offered):
            yield "FAIL", f"tenant {name}: no backend can apply its policy, so its requests would get a 503"
        elif unserved:
            yield "note", f"tenant {name}: no backend can apply its policy for {', '.join(unserved)}"
        for model in sorted(tenant.models.keys() - offered):
            yield "note", f"tenant {name}: it has an override for {model}, which it is not offered"
