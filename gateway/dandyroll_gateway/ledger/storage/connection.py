"""A Redis client for a URL: one server, Sentinel or Cluster, with or without TLS."""

import re
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any
from urllib.parse import urlsplit

import redis
import redis.asyncio
import redis.asyncio.retry
import redis.retry
from redis.backoff import NoBackoff
from redis.connection import parse_url
from redis.exceptions import RedisClusterException, RedisError

from dandyroll_gateway.ledger.storage.embedded import embedded_server
from dandyroll_policies.settings import Settings

Client = Any
"""redis-py's clients share their commands but no type that declares them."""

REDIS_FAILURES = (RedisError, RedisClusterException)
FAILURES = (*REDIS_FAILURES, OSError)


def connect(url: str, *, timeout: float = 30, asynchronous: bool = False) -> Client:
    """Return a client whose replies are bytes. It never retries, since callers know whether to wait."""
    library: Any = redis.asyncio if asynchronous else redis
    options = {
        "socket_timeout": timeout,
        "socket_connect_timeout": timeout,
        "retry": library.retry.Retry(NoBackoff(), 0),
        "protocol": 2,
    }
    parts = urlsplit(url)
    scheme, _, topology = parts.scheme.partition("+")
    if topology == "cluster":
        return library.RedisCluster.from_url(url.replace("+cluster", "", 1), max_connections=2**20, **options)
    if topology == "sentinel":
        # redis+sentinel://user:password@host:port,host:port/service
        credentials, at, hosts = parts.netloc.rpartition("@")
        sentinels = [urlsplit(f"//{host}") for host in hosts.split(",")]
        options |= parse_url(f"redis://{credentials}{at}?{parts.query}") | {"ssl": scheme == "rediss"}
        anonymous = options | {"username": None, "password": None, "db": 0}
        addresses = [(sentinel.hostname, sentinel.port or 26379) for sentinel in sentinels]
        watcher = library.Sentinel(addresses, sentinel_kwargs=options | {"db": 0}, **options)
        if options.get("password"):  # a sentinel that has no password refuses the master's
            watcher.sentinels += library.Sentinel(addresses, sentinel_kwargs=anonymous).sentinels
        return watcher.master_for(parts.path.strip("/"), max_connections=2**20)
    return library.Redis.from_url(url, max_connections=2**20, **options)


def describe(error: BaseException) -> str:
    """Return the cause, without the command that redis-py quotes from a pipeline or its dump of each sentinel."""
    cause = str(error).rpartition("caused error: ")[2]
    cause = "; ".join(dict.fromkeys(re.split(r"(?: :|,) <redis\..*?> - \S+: ", cause)))
    return f"{type(error).__name__}: {cause}"


@contextmanager
def redis_url(folder: Path, settings: Settings) -> Iterator[str]:
    """Yield the URL of the configured Redis, or of the embedded one, which runs for as long as anyone uses it."""
    if settings.redis:
        yield settings.redis
    else:
        with embedded_server(folder / settings.state / "redis") as url:
            yield url
