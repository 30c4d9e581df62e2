"""What a valid config's files show by themselves: `dandyroll check --offline`."""

import subprocess
from collections import defaultdict
from collections.abc import Iterator
from contextlib import suppress
from typing import Literal
from urllib.parse import urlsplit

from dandyroll_engine.keys import key_path
from dandyroll_policies.config import SETTINGS_FILE, Config
from dandyroll_policies.files import read_section
from dandyroll_policies.settings import Settings

Line = tuple[Literal["ok", "note", "FAIL"], str]
"""One finding of `dandyroll check`."""


def review(config: Config) -> Iterator[Line]:
    """Yield what is wrong with the keys and with how the secrets are kept."""
    counts = len(config.tenants), len({*config.keys, *config.named_keys}), len(config.settings.backends)
    yield "ok", "config: {} tenant(s), {} key(s), {} backend(s)".format(*counts)
    key_files = [key_path(config.folder / "keys", key_id) for key_id in sorted(config.named_keys)]
    if absent := [str(path) for path in key_files + config.secret_files if not path.exists()]:
        more = f" and {len(absent) - 3} more" * (len(absent) > 3)
        yield "note", f"absent, as in a clone, and needed to serve: {', '.join(absent[:3])}{more}"
    for path in sorted(config.folder.glob("keys/*.key")):
        if path.stat().st_mode & 0o004:
            yield "note", f"{path} can be read by every user; chmod 600 it"
    yield from _shared_keys(config)
    for backend in config.settings.backends:
        if backend.watermark and config.info_of(backend.watermark.key).compromised:
            yield "note", f"{backend.url}: its key {backend.watermark.key} is compromised; start it with another"
    yield from _secrets_in_git(config)


def review_backends(config: Config) -> Iterator[Line]:
    """Yield the policies that no backend is declared for. With the network, the probe finds these and more."""
    has_backend = config.settings.has_backend_for
    for name, tenant in config.active_tenants.items():
        unserved = [policy for policy in tenant.policies if policy.marks and not any(map(has_backend, policy.marks))]
        for mark in dict.fromkeys(policy.marks[0] for policy in unserved):
            level: Literal["note", "FAIL"] = "FAIL" if len(unserved) == len(tenant.policies) else "note"
            yield level, f"tenant {name}: no backend is declared with its mark {mark.to_json()}, or as plugin"


def _shared_keys(config: Config) -> Iterator[Line]:
    uses: dict[int | str, list[tuple[str, str]]] = defaultdict(list)
    for name, tenant in config.tenants.items():
        for key_id in sorted(tenant.key_ids):
            uses[config.keys.get(key_id, key_id)].append((name, key_id))  # two files can hold one value
    for pairs in uses.values():
        tenants, key_ids = (sorted(set(names)) for names in zip(*pairs, strict=True))
        if len(tenants) > 1:
            sharing = f"tenants {', '.join(tenants)} share the key {' = '.join(key_ids)}"
            yield "note", f"{sharing}, so a detection can credit its text to none of them"


def _secrets_in_git(config: Config) -> Iterator[Line]:
    """Ask git, if the folder is in a repository, which secrets it tracks or `git add -A` would add."""
    folder = config.folder
    patterns = ["keys/*.key", "keys/signing.pem", str(config.settings.pseudonym_secret_file)]
    patterns += (str(path.relative_to(folder)) for path in config.secret_files if path.is_relative_to(folder))
    url = urlsplit(read_section(folder / SETTINGS_FILE, Settings).redis or "")  # as written, not as overridden
    if url.password or "password=" in url.query:
        patterns.append(SETTINGS_FILE)
    inside = [pattern for pattern in patterns if not pattern.startswith(("/", ".."))]
    with suppress(OSError):  # no git here
        command = ["git", "ls-files", "-z", "--cached", "--others", "--exclude-standard", "--", *inside]
        listed = subprocess.run(command, cwd=folder, capture_output=True, text=True, errors="replace").stdout
        for name in filter(None, listed.split("\0")):
            remedy = "move Redis's URL to DANDYROLL_REDIS" if name == SETTINGS_FILE else "add it to .gitignore"
            yield "note", f"{folder / name} holds a secret, and git does not ignore it; {remedy}"
