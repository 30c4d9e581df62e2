"""A new config folder, readable by its owner only."""

import json
import re
import secrets
from contextlib import ExitStack
from pathlib import Path
from typing import NamedTuple

from dandyroll_engine.files import atomic_write
from dandyroll_engine.keys import create_key
from dandyroll_policies.config import SETTINGS_FILE, TENANT_NAME_PATTERN, TENANT_NAME_RULE, token_digest
from dandyroll_policies.files import ConfigError

_SETTINGS = """\
listen: {listen}
# metrics_listen: 127.0.0.1:9464     # Prometheus; keep it out of the tenants' reach
# redis: redis://127.0.0.1:6379      # left out, an embedded server keeps the records in ./state

# `dandyroll check` probes each backend, and prints the `vllm serve` line for one that does not match.
backends:
  - url: {url}
    # For stock vLLM, what it was started with. For one started with `dandyroll vllm-args`, just: plugin
    watermark: {backend_mark}
    # api_key_file: backend.secret   # if vLLM runs with --api-key
"""

_TENANT = """\
# Digests of bearer tokens; `dandyroll token` makes another.
api_keys: ["{api_key}"]
auditor_keys: ["{auditor_key}"]   # may see scores, reports and the detector

# With a single key (scheme: gumbel), one prompt gives much the same text every time.
watermark: {mark}

# Temperature 0, top_k 1 and beam search leave no room for a mark.
unmarkable: warn        # or reject, or raise_temperature
allow_opt_out: false
retention: 90d
"""


class Tokens(NamedTuple):
    api: str
    auditor: str


def new_token() -> str:
    return f"dr-{secrets.token_urlsafe(32)}"


def write_starter(folder: Path, tenant: str, backend_url: str, *, plugin: bool, listen: str) -> Tokens:
    if not re.fullmatch(TENANT_NAME_PATTERN, tenant):
        raise ConfigError(TENANT_NAME_RULE)
    tenant_file = folder / "tenants" / f"{tenant}.yaml"
    for path in (folder / SETTINGS_FILE, tenant_file):
        if path.exists():
            raise ConfigError(f"{path} exists already; nothing was changed")
    tokens = Tokens(new_token(), new_token())
    mark = f"{{key: {tenant}-1, scheme: dual_key_gumbel, context_width: 4, dedup: single_turn}}"
    settings = _SETTINGS.format(listen=listen, url=json.dumps(backend_url), backend_mark="plugin" if plugin else mark)
    policy = _TENANT.format(api_key=token_digest(tokens.api), auditor_key=token_digest(tokens.auditor), mark=mark)
    for path in (folder, folder / "keys", folder / "tenants"):
        path.mkdir(mode=0o700, parents=True, exist_ok=True)
    with ExitStack() as undo:  # half a folder would be in the way of the next try
        undo.callback(create_key(folder / "keys", f"{tenant}-1").unlink)
        for path, text in ((tenant_file, policy), (folder / SETTINGS_FILE, settings)):
            with atomic_write(path, private=True, replace=False) as file:
                file.write(text.encode())
            undo.callback(path.unlink)
        undo.pop_all()
    return tokens
