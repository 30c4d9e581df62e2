"""The keys, and the places where records go."""

from collections.abc import Iterator
from contextlib import suppress
from datetime import UTC, datetime

from redis.exceptions import ResponseError

from dandyroll_gateway.detection.shared_keys import configured_uses, shared_keys
from dandyroll_gateway.ledger import spool_file
from dandyroll_gateway.ledger.archive import Archive, ArchiveError
from dandyroll_gateway.ledger.connection import FAILURES, Client, connect, describe, redis_url
from dandyroll_gateway.ledger.embedded import EmbeddedServerError, server_binary
from dandyroll_gateway.ledger.key_history import changed_keys
from dandyroll_gateway.ledger.signing import PRIVATE_FILE, SigningError, signing_key, trusted_keys
from dandyroll_gateway.server.diagnosis.line import Line
from dandyroll_policies.config import Config


def check_storage(config: Config) -> Iterator[Line]:
    yield from _keys(config)
    yield from _signing(config)
    yield from _redis(config)
    for problem in spool_file.problems(config.state_folder):
        yield "FAIL", f"spool: {problem}"
    if archive := config.settings.archive:
        try:
            Archive(archive.url, config.folder).check_reachable()
            yield "ok", "archive: can be reached"
        except ArchiveError as error:
            yield "FAIL", str(error)


def _signing(config: Config) -> Iterator[Line]:
    try:
        trusted_keys(config.folder / "keys")
        if signing_key(config.folder / "keys") is None:
            cause = f"there is no keys/{PRIVATE_FILE}, so records are not sealed"
            yield (
                "FAIL" if config.settings.archive else "note",
                f"signing: {cause}; `dandyroll keys rotate-signing` makes one",
            )
    except SigningError as error:
        yield "FAIL", f"signing: {error}"


def _keys(config: Config) -> Iterator[Line]:
    for path in sorted((config.folder / "keys").glob("*.key")):
        if path.stat().st_mode & 0o004:
            yield "note", f"{path} can be read by every user; chmod 600 it"
    for key_ids, tenants in shared_keys(configured_uses(config), config.keys):
        sharing = f"tenants {', '.join(tenants)} share the key {' = '.join(key_ids)}"
        yield "note", f"{sharing}, so a detection can credit its text to none of them"


def _redis(config: Config) -> Iterator[Line]:
    embedded = config.settings.redis is None
    try:
        if embedded:
            yield "ok", f"redis: embedded, with {server_binary()}"
            if not config.state_folder.exists():
                return
        with redis_url(config.folder, config.settings) as url, connect(url, timeout=5) as client:
            if not embedded:
                yield from _own_redis(client)
            yield from _changed_keys(config, client)
    except (*FAILURES, EmbeddedServerError) as error:
        yield "FAIL", f"redis: {describe(error)}"


def _own_redis(client: Client) -> Iterator[Line]:
    client.ping()
    yield "ok", "redis: answers"
    with suppress(ResponseError):  # a restricted user may not ask
        if client.config_get("appendonly").get("appendonly") == "no":
            yield "note", "redis: appendonly is off, so a crash loses the records since the last snapshot"
        if client.config_get("maxmemory-policy").get("maxmemory-policy", "noeviction") != "noeviction":
            yield "note", "redis: when full it would evict records; set maxmemory-policy to noeviction"


def _changed_keys(config: Config, client: Client) -> Iterator[Line]:
    in_use = {key_id for _, key_id in configured_uses(config)}
    for key_id, *times in changed_keys(client, config.keys):
        first, last = (f"{datetime.fromtimestamp(time, UTC):%Y-%m-%d %H:%M}" for time in times)
        yield (
            "FAIL" if key_id in in_use else "note",
            f"key {key_id}: its value has changed, so the text that it marked from {first} to {last} UTC cannot be "
            "detected. Restore the file from a backup; a new value needs a new id",
        )
