"""`dandyroll check` tries what the config names: storage, the issuer, backends and tokenizers. See docs/check.md."""

import asyncio
import secrets
from collections.abc import Iterator
from contextlib import aclosing, contextmanager, suppress
from datetime import UTC, datetime
from pathlib import Path
from tempfile import TemporaryDirectory

from redis import RedisCluster
from redis.exceptions import ResponseError

from dandyroll_engine.detect import DetectionError
from dandyroll_engine.detect.tokens import load_tokenizer
from dandyroll_engine.sampling import Sampling
from dandyroll_engine.vllm.command import serve_line
from dandyroll_gateway.backends.backend import Backend
from dandyroll_gateway.backends.client import ProbeError
from dandyroll_gateway.backends.fleet import Fleet
from dandyroll_gateway.backends.marks import identify_mark, sampler
from dandyroll_gateway.backends.monitor import Prober, described
from dandyroll_gateway.backends.traits import Traits
from dandyroll_gateway.identity import FAILURES as ISSUER_FAILURES
from dandyroll_gateway.identity import issuer_of
from dandyroll_gateway.ledger.signing import PRIVATE_FILE, SigningError, signing_key, trusted_keys
from dandyroll_gateway.ledger.storage.archive import Archive, ArchiveError
from dandyroll_gateway.ledger.storage.connection import FAILURES, Client, connect, describe, redis_url
from dandyroll_gateway.ledger.storage.embedded import EmbeddedServerError, embedded_server, server_binary
from dandyroll_gateway.ledger.storage.key_history import changed_keys
from dandyroll_gateway.ledger.storage.store import try_write
from dandyroll_gateway.ledger.writing import spool
from dandyroll_policies.config import Config
from dandyroll_policies.review import Line


def try_everything(config: Config) -> Iterator[Line]:
    """Yield a line for each thing that was tried."""
    yield from _signing(config)
    yield from _redis(config)
    for problem in spool.problems(config.state_folder):
        yield "FAIL", f"spool: {problem}"
    if config.settings.archive:
        yield _archive(Archive(config.settings.archive.url, config.folder))
    yield from asyncio.run(_issuer_and_backends(config))


def _signing(config: Config) -> Iterator[Line]:
    try:
        trusted_keys(config.folder / "keys")
        if signing_key(config.folder / "keys") is None:
            cause = f"there is no keys/{PRIVATE_FILE}, so records are not sealed"
            remedy = "`dandyroll keys rotate-signing` makes one"
            yield "FAIL" if config.settings.archive else "note", f"signing: {cause}; {remedy}"
    except SigningError as error:
        yield "FAIL", f"signing: {error}"


def _redis(config: Config) -> Iterator[Line]:
    try:
        with _redis_url(config) as url, connect(url, timeout=5) as client:
            try_write(client)
            kind = "" if config.settings.redis else f" (embedded, with {server_binary()})"
            yield "ok", f"redis: wrote a record and read it back{kind}"
            if config.settings.redis:
                yield from _redis_settings(client)
            yield from _changed_keys(config, client)
    except (*FAILURES, EmbeddedServerError) as error:
        yield "FAIL", f"redis: {describe(error)}"


@contextmanager
def _redis_url(config: Config) -> Iterator[str]:
    """Start any embedded Redis, but leave no state folder where there was none: `serve` may run as another user."""
    if config.settings.redis or config.state_folder.exists():
        with redis_url(config.folder, config.settings) as url:
            yield url
    else:
        parent = next(filter(Path.exists, config.state_folder.absolute().parents))
        with TemporaryDirectory(prefix=".check-", dir=parent) as folder, embedded_server(Path(folder)) as url:
            yield url


def _redis_settings(client: Client) -> Iterator[Line]:
    """Check persistence and eviction. They are read from INFO, since managed services close CONFIG."""
    try:
        nodes = client.get_primaries() if isinstance(client, RedisCluster) else ()
        servers = [client.info(target_nodes=node) for node in nodes] or [client.info()]
    except ResponseError:
        yield "note", "redis: this user may not run INFO, so its persistence and maxmemory-policy were not checked"
        return
    if any(info.get("aof_enabled") == 0 for info in servers):
        yield "note", "redis: appendonly is off, so a crash loses the records since the last snapshot"
    if any(info.get("maxmemory_policy", "noeviction") != "noeviction" for info in servers):
        yield "note", "redis: when full it would evict records; set maxmemory-policy to noeviction"


def _changed_keys(config: Config, client: Client) -> Iterator[Line]:
    in_use = {key_id for tenant in config.active_tenants.values() for key_id in tenant.key_ids}
    for key_id, *times in changed_keys(client, config.keys):
        first, last = (f"{datetime.fromtimestamp(time, UTC):%Y-%m-%d %H:%M}" for time in times)
        yield (
            "FAIL" if key_id in in_use else "note",
            f"key {key_id}: its value has changed, so the text that it marked from {first} to {last} UTC cannot be "
            "detected. Restore the file from a backup; a new value needs a new id",
        )


def _archive(archive: Archive) -> Line:
    """Do to a scratch file all that maintenance does to real ones. No tenant's name starts with `_`."""
    name = f"_check/{secrets.token_hex(8)}"
    try:
        archive.write(name, name.encode())
        try:
            if archive.read(name) != name.encode() or name not in archive.names("_check"):
                return "FAIL", "archive: a file that was just written cannot be found again"
        finally:
            archive.delete(name)
    except ArchiveError as error:
        return "FAIL", str(error)
    except OSError as error:
        return "FAIL", f"archive: {error}"
    return "ok", "archive: wrote, read, listed and deleted a file"


async def _issuer_and_backends(config: Config) -> list[Line]:
    fleet = Fleet()
    fleet.backends = [Backend(config, settings) for settings in config.settings.backends]
    found = await asyncio.gather(_issuer(config), *(_backend(config, backend) for backend in fleet.backends))
    return [*(line for lines in found for line in lines), *_tokenizers(config, fleet), *_tenants(config, fleet)]


async def _issuer(config: Config) -> list[Line]:
    if not (oidc := config.settings.oidc):
        return []
    try:
        count = await issuer_of(config, oidc).fetch_keys()
        return [("ok" if count else "FAIL", f"issuer: read {count} signing key(s) from {oidc.issuer}")]
    except ISSUER_FAILURES as error:
        cause = str(error).partition("\n")[0] or type(error).__name__
        return [("FAIL", f"issuer: {oidc.issuer}: {cause}")]


def _tokenizers(config: Config, fleet: Fleet) -> Iterator[Line]:
    """Load each model's tokenizer as a detection would. Without a key there is nothing to detect yet."""
    generating = [backend for backend in fleet.backends if not backend.embeds_only]
    for name in sorted({backend.tokenizer(model) for backend in generating for model in backend.models}):
        try:
            yield "ok", f"tokenizer {name}: loaded, with {load_tokenizer(name).size:,} tokens"
        except DetectionError as error:
            yield "FAIL" if config.keys else "note", f"{error}. Detection needs it"


async def _backend(config: Config, backend: Backend) -> list[Line]:
    """Probe a backend once, as `serve` would."""
    prober, settings, mark = Prober(backend), backend.settings, backend.settings.watermark
    async with aclosing(backend.client):
        await prober.check_health()
        if backend.up:
            await prober.verify()
        problems = [*backend.faults.values(), *sorted(backend.failed.values())]
        if mark and mark.key in backend.failed and not backend.needs_sweep:  # or only some engines lack the mark
            with suppress(ProbeError):
                found = await identify_mark(sampler(backend.client, {"watermarking": True}), mark, config.keys)
                if found != mark:
                    problems.append(f"it marks with {described(found) if found else 'none of the keys in this config'}")

    models = ", ".join(backend.models)
    if backend.embeds_only:
        return [("ok", f"{settings.url}: generates nothing; serves {models}")]
    if problems or not backend.traits:
        model = backend.tokenizer(next(iter(backend.models), "MODEL"))
        line = serve_line(model, config.folder / "keys", mark, plugin=settings.plugin)
        return [("FAIL", f"{settings.url}: {'; '.join(problems)}\nStart it with:\n  {line}")]
    marks = f"marks with {', '.join(sorted(backend.verified))}" if backend.verified else "marks nothing"
    summary = f"marks with {described(mark)}" if mark else f"{marks} ({'plugin' if settings.plugin else 'off'})"
    lines: list[Line] = [("ok", f"{settings.url}: {summary}; {backend.traits.logprobs_mode}; serves {models}")]
    return lines + [("note", f"{settings.url}: {note}") for note in _notes(backend, backend.traits)]


def _notes(backend: Backend, traits: Traits) -> Iterator[str]:
    if traits.logprobs_mode == "raw_logprobs":
        unseen = " or ".join(traits.unseen_defaults)
        how = f"skewed where a request leaves {unseen} to the model" if unseen else "estimated"
        yield f"entropy will be {how}; --logprobs-mode processed_logprobs makes it exact"
        own = {name: value for name, value in traits.defaults._asdict().items() if value != getattr(Sampling(), name)}
        if own:
            yield f"the model's defaults are taken as {', '.join(f'{name} {value:g}' for name, value in own.items())}"
    if traits.defaults.greedy:
        yield "the model's default is greedy, so requests that rely on it are unmarkable"
    if (mark := backend.settings.watermark) and not backend.dedup_confirmed:
        yield f"its dedup scope could not be confirmed, and is taken to be {mark.dedup}"
    if backend.too_slow and backend.verified:
        yield "it answers so slowly that only a few samples were drawn; if it hides several engines, set `engines`"
    if "enable_response_messages" in traits.responses_refuses:
        yield "its /v1/responses gives no token ids, so those records have no entropy; set VLLM_USE_RUST_FRONTEND=0"


def _tenants(config: Config, fleet: Fleet) -> Iterator[Line]:
    """Compare each tenant's policy for each model with what the backends were seen to do."""
    models = sorted({model for backend in fleet.backends if not backend.embeds_only for model in backend.models})
    aliases = {model: fleet.aliases(model) for model in models}
    for name, tenant in config.active_tenants.items():
        offered, unserved, refusing_min_p = list(filter(tenant.allows, models)), [], set()
        for model in offered:
            policy, serving = tenant.policy_for(model, aliases[model]), fleet.serving(model)
            if not any(backend.was_seen_to_apply(mark) for backend in serving for mark in policy.marks or (None,)):
                unserved.append(model)
            if policy.unmarkable == "near_ties":
                refusing_min_p |= {each.settings.url for each in serving if each.traits and not each.traits.takes_min_p}
        if unserved == offered:
            yield "FAIL", f"tenant {name}: no backend can apply its policy, so its requests would get a 503"
        elif unserved:
            yield "note", f"tenant {name}: no backend can apply its policy for {', '.join(unserved)}"
        for url in sorted(refusing_min_p):
            cause = f"near_ties needs min_p, which {url} refuses, as vLLM before 0.36 does under speculative decoding"
            yield "FAIL", f"tenant {name}: {cause}. Upgrade it, drop speculation, or use raise_temperature"
        for model in sorted(tenant.models.keys() - {alias for each in offered for alias in aliases[each]}):
            yield "note", f"tenant {name}: it has an override for {model}, which it is not offered"
