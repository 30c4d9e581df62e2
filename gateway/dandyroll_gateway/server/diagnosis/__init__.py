"""What `dandyroll check` finds. docs/check.md says what to do about each message."""

import asyncio
from collections.abc import Iterator

from dandyroll_gateway.server.diagnosis.backends import check_backends
from dandyroll_gateway.server.diagnosis.line import Line
from dandyroll_gateway.server.diagnosis.storage import check_storage
from dandyroll_policies.config import Config


def diagnose(config: Config) -> Iterator[Line]:
    yield from check_storage(config)
    yield from asyncio.run(check_backends(config))
