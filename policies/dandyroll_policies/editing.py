"""Change keys and tokens by editing the config's files, and leave the rest of their text as it is."""

import fcntl
import itertools
import os
import re
import secrets
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any, Literal, NamedTuple

import yaml

from dandyroll_engine.files import atomic_write
from dandyroll_engine.keys import create_key
from dandyroll_policies.config import SETTINGS_FILE, Config, token_digest
from dandyroll_policies.files import ConfigError, Token, parse_yaml
from dandyroll_policies.tenant import Policy


@contextmanager
def locked(folder: Path) -> Iterator[None]:
    """One command at a time reads and edits a config folder, or a revoked token could come back."""
    descriptor = os.open(folder, os.O_RDONLY)
    try:
        fcntl.flock(descriptor, fcntl.LOCK_EX)
        yield
    finally:
        os.close(descriptor)


@contextmanager
def editing(path: Path) -> Iterator[dict[str, Any]]:
    """Yields the fields of a valid file, to be set or added to. A running gateway never reads half of the result."""
    content = path.read_bytes()
    encoding = yaml.reader.Reader(content).encoding or "utf-8"
    text = content.decode(encoding)
    fields = _unshared(parse_yaml(text))
    yield fields
    with suppress(yaml.YAMLError):
        for _ in range(2):  # a change under an anchor reaches its aliases too, and the second round puts those back
            text = _apply(text, _changes(text, yaml.compose(text, _Composer), parse_yaml(text), fields))
        if parse_yaml(text) == fields:
            with atomic_write(path) as file:
                file.write(text.encode(encoding))
            return
    raise ConfigError(f"{path}: its layout is beyond this command, so edit it yourself; nothing was changed")


class _Splice(NamedTuple):
    start: int
    end: int
    text: str


class _Composer(yaml.SafeLoader):
    """Gives an alias a node of its own, at the place where it is written."""

    def compose_node(self, parent: Any, index: Any) -> Any:
        if not self.check_event(yaml.AliasEvent):
            return super().compose_node(parent, index)
        event: Any = self.get_event()  # type: ignore[no-untyped-call]
        return yaml.ScalarNode("alias", "", event.start_mark, event.end_mark)


def _changes(text: str, node: Any, old: Any, new: Any) -> Iterator[_Splice]:
    if old == new:
        return
    if isinstance(node, yaml.MappingNode) and node.value and isinstance(new, dict):
        written = {key.value: (key, value) for key, value in node.value}
        for name, value in new.items():
            if name in written:
                key, child = written[name]
                if _is_block(child) and value == [] != old[name]:
                    yield _Splice(place := _after(r" *:( *&\S+)?", text, key.end_mark.index), place, " []")
                yield from _changes(text, child, old[name], value)
            elif name not in old or old[name] != value:
                yield _addition(text, node, _field(name, value, may_span_lines=_is_block(node)))
    elif isinstance(node, yaml.SequenceNode) and node.value and isinstance(new, list) and _spans_lines(node):
        kept = 0
        for child, value in zip(node.value, old, strict=True):
            if new[kept : kept + 1] == [value]:
                kept += 1
            else:
                yield _removal(text, node, child)
        if node.flow_style and new[kept:]:
            last_stays = kept and new[kept - 1] == old[-1]
            yield _Splice(end := _end(node.value[-1]), end, ", " * bool(last_stays) + _flow(new[kept:])[1:-1])
        else:
            yield from (_addition(text, node, f"- {_flow(value)}") for value in new[kept:])
    else:
        yield _Splice(_after(r"&\S+\s+", text, node.start_mark.index), _end(node), _flow(new))  # its anchor stays


def _field(name: str, value: Any, *, may_span_lines: bool) -> str:
    if may_span_lines and isinstance(value, list) and any(isinstance(item, dict) for item in value):
        return f"{_flow(name)}:" + "".join(f"\n  - {_flow(item)}" for item in value)
    return f"{_flow(name)}: {_flow(value)}"


def _addition(text: str, collection: Any, entry: str) -> _Splice:
    last = collection.value[-1]
    if collection.flow_style:
        return _Splice(end := _end(last[1]), end, f", {entry}")
    first = last[0].start_mark.index if isinstance(last, tuple) else _dash(text, last)
    indent = first - max(text.rfind("\n", 0, first), text.rfind("\ufeff", 0, first)) - 1
    # Comments that are indented further belong to the last entry, and may be fields of it that wait to be turned on.
    end = _after(rf"(\r?\n {{{indent + 1},}}#[^\r\n]*)*", text, _line_end(text, _end(collection)))
    return _Splice(end, end, f"\n{entry}".replace("\n", ("\r\n" if "\r\n" in text else "\n") + " " * indent))


def _removal(text: str, sequence: Any, item: Any) -> _Splice:
    if sequence.flow_style:
        return _Splice(item.start_mark.index, _after(r"\s*, *", text, _end(item)), "")
    line_break = text.rindex("\n", 0, _dash(text, item))
    return _Splice(line_break - (text[line_break - 1] == "\r"), _line_end(text, _end(item)), "")


def _is_block(node: Any) -> bool:
    return isinstance(node, yaml.CollectionNode) and not node.flow_style


def _spans_lines(node: Any) -> bool:
    return _is_block(node) or node.start_mark.line != node.end_mark.line


def _end(node: Any) -> int:
    """Of its last value. A block's own end lies after the comments that follow it."""
    if not _is_block(node):
        return int(node.end_mark.index)
    last = node.value[-1]
    return _end(last[1] if isinstance(last, tuple) else last)


def _dash(text: str, item: Any) -> int:
    return text.rindex("-", 0, item.start_mark.index)


def _line_end(text: str, index: int) -> int:
    return _after(r"[^\r\n]*", text, index)


def _after(pattern: str, text: str, index: int) -> int:
    match = re.compile(pattern).match(text, index)
    return match.end() if match else index


def _flow(value: Any) -> str:
    return yaml.safe_dump([value], default_flow_style=True, sort_keys=False, width=2**30).strip()[1:-1]


def _apply(text: str, splices: Iterator[_Splice]) -> str:
    pieces: list[str] = []
    position = 0
    for start, end, replacement in sorted(splices, key=lambda splice: splice[:2]):
        pieces += text[position:start], replacement
        position = max(position, end)
    return "".join(pieces) + text[position:]


def _unshared(value: Any) -> Any:
    if isinstance(value, dict):
        return {name: _unshared(part) for name, part in value.items()}
    return [_unshared(part) for part in value] if isinstance(value, list) else value


# Rotate and retire keys by editing the tenants' files, with their comments kept.
#
# A key's file is never removed: text that it marked must stay detectable.

KeyState = Literal["current", "previous", "retired"]


def key_users(config: Config, key_id: str) -> dict[str, KeyState]:
    """The tenants whose policies name this key."""
    users: dict[str, KeyState] = {}
    for name, tenant in config.tenants.items():
        if any(policy.watermark and policy.watermark.key == key_id for policy in tenant.policies):
            users[name] = "current"
        elif any(key_id in policy.previous_keys for policy in tenant.policies):
            users[name] = "previous"
    return users


def rotate(config: Config, tenant: str, model: str | None = None) -> tuple[str, str]:
    """Give the tenant a new key; the old one serves wherever no backend has the new yet. Returns both ids."""
    path = config.tenant_file(tenant)
    if model and model not in config.tenants[tenant].models:
        raise ConfigError(f"{tenant} has no override for the model {model}")
    policy = config.tenants[tenant].policy_for(model or "")
    if policy.watermark is None:
        raise ConfigError(f"{tenant} has no key to rotate: its watermark is off")
    old = policy.watermark.key
    stem = re.sub(r"-\d+$", "", old)[:40]
    numbers = [int(match[1]) for name in config.keys if (match := re.fullmatch(rf"{re.escape(stem)}-(\d+)", name))]
    new = f"{stem}-{max(numbers, default=1) + 1}"
    create_key(config.folder / "keys", new)
    with editing(path) as document:
        section = document["models"][model] if model else document
        section.setdefault("watermark", {})["key"] = new
        section["previous_keys"] = [old, *policy.previous_keys]
    return old, new


def retire(config: Config, key_id: str) -> list[str]:
    """Stop marking with a previous key. Returns the tenants that still allowed it."""
    if key_id not in config.keys:
        raise ConfigError(f"there is no key {key_id} in {config.folder / 'keys'}")
    users = key_users(config, key_id)
    for name, state in users.items():
        if state == "current":
            raise ConfigError(f"{key_id} is the current key of {name}; run `dandyroll keys rotate {name}` first")
        if any(_rests_on(config, policy, key_id) for policy in config.tenants[name].policies):
            raise ConfigError(f"{name} would have no backend without {key_id}; add one with its current key first")
    for name in users:
        with editing(config.tenant_file(name)) as document:
            for section in itertools.chain([document], document.get("models", {}).values()):
                if key_id in section.get("previous_keys", ()):
                    section["previous_keys"].remove(key_id)
    return list(users)


def _rests_on(config: Config, policy: Policy, key_id: str) -> bool:
    backends = config.settings.backends
    available = {
        mark.key for mark in policy.marks for backend in backends if backend.plugin or backend.watermark == mark
    }
    return available == {key_id}


SHORT_DIGEST = len("sha256:") + 12


class Listed(NamedTuple):
    token: Token
    tenants: tuple[str, ...] | None
    """None for all."""
    field: str
    """`api_keys` or `auditor_keys` in the tenant's file, or `auditors` in dandyroll.yaml."""


def new_token() -> str:
    return f"dr-{secrets.token_urlsafe(32)}"


def listed_tokens(config: Config) -> Iterator[Listed]:
    for name, tenant in config.tenants.items():
        yield from (Listed(token, (name,), "api_keys") for token in tenant.api_keys)
        yield from (Listed(token, (name,), "auditor_keys") for token in tenant.auditor_keys)
    yield from (Listed(auditor, auditor.tenants, "auditors") for auditor in config.settings.auditors)


def issue(config: Config, token: str, name: str, tenants: Sequence[str] | None, *, auditor: bool) -> None:
    """The token of one tenant goes into its file. That of several, or of all (None), is an auditor's."""
    paths = [config.tenant_file(tenant) for tenant in tenants or ()]
    entry: dict[str, object] = {"name": name, "digest": token_digest(token)}
    if tenants and len(tenants) == 1:
        path, field = paths[0], "auditor_keys" if auditor else "api_keys"
        beside: Sequence[Token] = config.tenants[tenants[0]].api_keys + config.tenants[tenants[0]].auditor_keys
    else:
        path, field, beside = config.folder / SETTINGS_FILE, "auditors", config.settings.auditors
        entry["tenants"] = list(tenants) if tenants else "all"
    if any(other.name == name for other in beside):
        raise ConfigError(f"{path} has a token named {name} already; revoke it, or choose another name")
    with editing(path) as fields:
        fields.setdefault(field, []).append(entry)


def revoke(config: Config, name_or_digest: str, tenant: str | None) -> Listed:
    def is_meant(listed: Listed) -> bool:
        by_digest = len(name_or_digest) >= SHORT_DIGEST and listed.token.digest.startswith(name_or_digest.lower())
        is_tenants = tenant is None or (listed.tenants == (tenant,) and listed.field != "auditors")
        return is_tenants and (by_digest or listed.token.name == name_or_digest != "")

    every = list(listed_tokens(config))
    found = list(filter(is_meant, every))
    if not found:  # what was typed is not quoted, as it may be the token itself
        raise ConfigError("no token has that name or digest; `dandyroll token list` shows them")
    if len(digests := {listed.token.digest for listed in found}) > 1:
        raise ConfigError(f"{len(digests)} tokens have that name; add --tenant, or give the digest")
    others = (listed for listed in every if listed.token.digest not in digests)
    if not (config.settings.oidc or any(listed.field == "api_keys" for listed in others)):
        raise ConfigError("this is the last token that may call models, and a config needs one; make another first")

    first = found[0]
    in_tenant = first.tenants and first.field != "auditors" and config.tenant_file(first.tenants[0])
    with editing(in_tenant or config.folder / SETTINGS_FILE) as fields:
        for field in {"auditors", "api_keys", "auditor_keys"} & fields.keys():
            fields[field] = [entry for entry in fields[field] if _digest_of(entry) not in digests]
    return first


def _digest_of(entry: str | dict[str, str]) -> str:
    return (entry if isinstance(entry, str) else entry["digest"]).strip().lower()
