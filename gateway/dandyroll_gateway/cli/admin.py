"""The commands that write and change a config folder: `init`, `schemas`, `tenants`, `keys` and `token`.

A key's file is never removed, since the text that it marked must stay detectable. Each command edits its files in an
order that leaves the folder valid at each step, because a running gateway may read it in between.
"""

import json
import re
import shlex
from collections.abc import Iterable
from contextlib import AbstractContextManager
from datetime import UTC, datetime, timedelta
from itertools import zip_longest
from pathlib import Path
from typing import Any

import click
from pydantic import ValidationError

from dandyroll_engine.keys import commitment_of, create_key
from dandyroll_engine.vllm.command import serve_line
from dandyroll_engine.watermark import Watermark
from dandyroll_gateway.cli._common import FOLDER, config_option, open_ledger
from dandyroll_policies import admin, settings
from dandyroll_policies.config import (
    SETTINGS_FILE,
    SHARED_TOKENS,
    TENANT_TOKENS,
    Config,
    Need,
    load_config,
    token_digest,
)
from dandyroll_policies.editing import editing
from dandyroll_policies.files import SHORT_DIGEST, ConfigError, parse_duration, parse_time

_format_option = click.option("--format", "form", type=click.Choice(["table", "json"], False), default="table")


def _backend_url(text: str) -> str:
    try:
        return settings.backend_url(text)
    except ValueError as error:  # click's own message would quote the URL, which may hold a password
        raise click.BadParameter(str(error)) from None


def _past_time(text: str) -> datetime:
    now = datetime.now(UTC)
    try:
        time = now - timedelta(seconds=parse_duration(text))
    except (ValueError, OverflowError):
        try:
            time = parse_time(text)
        except ValueError as error:
            raise click.BadParameter(f"{error}, or an age, such as 7d") from None
    if time > now:
        raise click.BadParameter("that time is in the future; it is in UTC unless it has an offset")
    return time


@click.command()
@click.argument("folder", metavar="DIR", type=FOLDER)
@click.option("--tenant", default="acme", show_default=True, help="The first tenant's name.")
@click.option("--backend", type=_backend_url, default="http://127.0.0.1:8000", show_default=True, metavar="URL")
@click.option("--observe", is_flag=True, help="Audit a vLLM as it is, with no key and no mark, and forecast the gain.")
@click.option("--plugin", is_flag=True, help="The backend runs Dandyroll's plugin, not stock vLLM.")
def init(folder: Path, tenant: str, backend: str, observe: bool, plugin: bool) -> None:
    """Write a config folder with a random key and tokens."""
    from dandyroll_gateway.ledger.signing import create_signing_key

    tokens = admin.write_starter(folder, tenant, backend, plugin=plugin, observe=observe, listen="127.0.0.1:8080")
    create_signing_key(folder / "keys")
    config = f"--config {shlex.quote(str(folder))}"
    steps = [f"dandyroll check {config}", f"dandyroll serve {config}"]
    if plugin or not observe:
        mark = load_config(folder, need="settings").tenants[tenant].watermark
        steps.insert(0, serve_line("MODEL", folder / "keys", mark, plugin=plugin))
    if observe:
        steps += f"dandyroll audit {config}  # what marking would give", f"dandyroll tenants mark {tenant} {config}"
    _show_tokens(folder, tenant, tokens)
    click.echo("\n  ".join(["\nNext:\n", *steps]))


@click.command()
@config_option
def schemas(folder: Path) -> None:
    """Write this version's JSON Schemas of the config's files into its folder schemas/."""
    admin.write_schemas(folder / "schemas")
    click.echo(f"Wrote {folder / 'schemas'}.")


@click.group()
def tenants() -> None:
    """Add, list and retire tenants, and turn on their marks."""


@tenants.command("add")
@click.argument("name")
@config_option
@click.option("--observe", is_flag=True, help="Audit it with no key and no mark.")
def add_tenant(name: str, folder: Path, observe: bool) -> None:
    """Write a tenant's file, with a key and two tokens of its own."""
    with _changing(folder) as config:
        key_id = None if observe else admin.next_key_id(config, name)
        _show_tokens(folder / f"tenants/{name}.yaml", name, admin.write_tenant(config, name, key_id))
    if key_id:
        _show_stock_engine(config, Watermark(key=key_id))


@tenants.command("mark")
@click.argument("name")
@config_option
@click.option(
    "--backend", "urls", type=_backend_url, multiple=True, metavar="URL", help="Of several, one that will mark."
)
@click.option("--plugin", is_flag=True, help="The backend will run Dandyroll's plugin, not stock vLLM.")
def mark_tenant(name: str, folder: Path, urls: tuple[str, ...], plugin: bool) -> None:
    """Go from observing a tenant to marking: make its key, and declare it for the tenant and the backend."""
    with _changing(folder) as config:
        path = _file_of_active(config, name)
        if mark := config.tenants[name].watermark:
            raise ConfigError(f"{name} marks with {mark.key} already")
        urls = _backends_to_declare(config, urls, plugin)
        key_id = admin.next_key_id(config, name)
        admin.add_key(config, key_id, [name])
        if urls:
            with editing(folder / SETTINGS_FILE) as document:
                for backend, entry in zip(config.settings.backends, document["backends"], strict=True):
                    if backend.url in urls:
                        entry["watermark"] = "plugin" if plugin else admin.default_mark(key_id)
        with editing(path) as document:
            document["watermark"] = admin.default_mark(key_id)
    click.echo(f"{name} now marks with {key_id}. Its requests get a 503 until a backend does.")
    if urls:
        line = serve_line("MODEL", folder / "keys", Watermark(key=key_id), plugin=plugin)
        click.echo(f"Start vLLM again with these flags beside your own:\n\n  {line}")
    else:
        click.echo(f"Give the engines keys/{key_id}.key, unless they read this folder.\n")
    click.echo(f"  dandyroll check --config {shlex.quote(str(folder))}")


def _backends_to_declare(config: Config, named: tuple[str, ...], plugin: bool) -> tuple[str, ...]:
    """Return the urls that were named, or else the only candidate. If a plugin backend exists, none is needed."""
    backends = config.settings.backends
    if not named and any(backend.plugin for backend in backends):
        return ()
    candidates = tuple(each.url for each in backends if not each.plugin and (plugin or not each.watermark))
    if not candidates:
        raise ConfigError("every backend has its one key; add another, or use --plugin")
    if {*named} - {*candidates} or (not named and len(candidates) > 1):
        raise ConfigError(f"name with --backend those that are to mark, of {', '.join(candidates)}")
    return named or candidates


@tenants.command("retire")
@click.argument("name")
@config_option
def retire_tenant(name: str, folder: Path) -> None:
    """End a tenant's tokens. Its text stays attributable, and its records readable until they expire."""
    with _changing(folder) as config:
        path, now = _file_of_active(config, name), admin.timestamp()
        if len(config.active_tenants) > 1:
            _keep_a_caller(config, ending={listed.token.digest for listed in config.tokens() if listed.file == path})
        if own_keys := [key for key in config.tenants[name].key_ids if _key_users(config, key).keys() == {name}]:
            admin.describe_keys(config, {key_id: {"retired": now} for key_id in own_keys})
        with editing(path) as document:
            document.update({field: [] for field in TENANT_TOKENS.values() if field in document}, retired=now)
    click.echo(f"{name} is retired, and its tokens have ended. Keep its file and its keys.")
    click.echo("The `audit` and `detect` commands still cover it, and so do the auditors in dandyroll.yaml.")


@tenants.command("list")
@config_option
@_format_option
def list_tenants(folder: Path, form: str) -> None:
    """Show each tenant's policy, and how many tokens it has."""
    rows = [
        {
            "tenant": name,
            "key": tenant.watermark and tenant.watermark.key,
            "scheme": tenant.watermark and tenant.watermark.scheme,
            "unmarkable": tenant.unmarkable,
            "overrides": list(tenant.models),
            "caller_tokens": len(tenant.api_keys),
            "auditor_tokens": len(tenant.auditor_keys),
            "retired": tenant.retired and f"{tenant.retired:%Y-%m-%d}",
        }
        for name, tenant in load_config(folder, need="policies").tenants.items()
    ]
    _show_rows(rows, form)


@click.group()
def keys() -> None:
    """Make, list, rotate and retire watermark keys, or declare one compromised."""


@keys.command("new")
@click.argument("key_id", metavar="ID")
@config_option
@click.option("--keys", "keys_folder", type=FOLDER, metavar="DIR", help="A folder of keys, in place of the config's.")
def new_key(key_id: str, folder: Path, keys_folder: Path | None) -> None:
    """Write a random key, for a tenant's file to name."""
    if keys_folder:
        keys_folder.mkdir(mode=0o700, parents=True, exist_ok=True)
    if keys_folder or not (folder / SETTINGS_FILE).exists():
        path = create_key(keys_folder or folder / "keys", key_id)
    else:
        with _changing(folder, need="settings") as config:  # a tenant may name the key already
            path = admin.add_key(config, key_id)
    click.echo(f"Wrote {path}.")


@keys.command("list")
@config_option
@_format_option
def list_keys(folder: Path, form: str) -> None:
    """Show each key's state and dates, and every configuration that was served under it. Never the secret."""
    from dandyroll_gateway.ledger.storage.key_history import read_commitments
    from dandyroll_gateway.ledger.storage.store import read_served

    config = load_config(folder, need="policies")
    with open_ledger(folder) as client:
        served, commitments = read_served(client), read_commitments(client)
    rows = []
    for key_id in sorted({*config.keys, *config.key_info, *(use.watermark.key for use in served)}):
        users, info = _key_users(config, key_id), config.info_of(key_id)
        commitment = commitment_of(key_id, config.keys[key_id]) if key_id in config.keys else None
        uses = [
            use._asdict()
            | {"watermark": json.loads(use.watermark.to_json()), "first": _iso(use.first), "last": _iso(use.last)}
            for use in served
            if use.watermark.key == key_id
        ]
        row: dict[str, Any] = {"key": key_id, "state": _key_state(config, key_id, was_served=bool(uses))}
        row |= info.model_dump(mode="json") | {"tenants": sorted({*users, *info.tenants})}
        row |= {"commitment": commitment, "committed": commitment in commitments, "served": uses}
        rows += [row] if form == "json" else _table_lines(row)
    _show_rows(rows, form)


def _key_state(config: Config, key_id: str, *, was_served: bool) -> str:
    if key_id not in config.keys:
        return "file missing"
    if config.info_of(key_id).compromised:
        return "compromised"
    if uses := _key_users(config, key_id).values():
        return "current" if "current" in uses else "previous"
    return "retired" if was_served or config.info_of(key_id).retired else "unused"


def _table_lines(row: dict[str, Any]) -> list[dict[str, Any]]:
    """Return a line for each configuration that was served under a key, or one line if there was none."""
    headings = "key", "state", "tenant", "model", "scheme", "first_served", "last_served"
    uses = [
        (use["tenant"], use["model"], use["watermark"]["scheme"], use["first"][:10], use["last"][:10])
        for use in row["served"]
    ]
    return [dict(zip_longest(headings, (row["key"], row["state"], *use))) for use in uses or [(row["tenants"],)]]


def _iso(unix_time: float) -> str:
    return datetime.fromtimestamp(unix_time, UTC).isoformat(timespec="seconds")


@keys.command("rotate")
@click.argument("tenant")
@config_option
@click.option("--model", help="Rotate the key of this model's override.")
def rotate_key(tenant: str, folder: Path, model: str | None) -> None:
    """Give a tenant a new key. The old one serves until a backend has the new."""
    with _changing(folder) as config:
        path = _file_of_active(config, tenant)
        if model and model not in config.tenants[tenant].models:
            raise ConfigError(f"{tenant} has no override for the model {model}")
        policy = config.tenants[tenant].policy_for(model or "")
        if policy.watermark is None:
            remedy = "`dandyroll tenants mark` turns it on"
            raise ConfigError(f"{tenant} has no key to rotate: its watermark is off. {remedy}")
        old = policy.watermark.key
        # A key that is shared with another tenant, or named after one, does not pass its name on.
        owners = {*_key_users(config, old), *config.info_of(old).tenants, *config.tenants.keys() & {_stem(old)}}
        new = admin.next_key_id(config, tenant if owners - {tenant} else _stem(old))
        admin.add_key(config, new, [tenant])
        with editing(path) as document:
            section = document["models"][model] if model else document
            section.setdefault("watermark", {})["key"] = new
            section["previous_keys"] = [old, *policy.previous_keys]
    click.echo(f"{tenant} now marks with {new}, and with {old} only where no backend has {new}.")
    _show_stock_engine(config, policy.watermark.model_copy(update={"key": new}), model)
    click.echo(f"Once every backend has it, run: dandyroll keys retire {old}")


@keys.command("retire")
@click.argument("key_id", metavar="ID")
@config_option
def retire_key(key_id: str, folder: Path) -> None:
    """Stop marking with a previous key. Its file stays, for detection."""
    with _changing(folder) as config:
        for name, use in _key_users(config, key_id, must_exist=True).items():
            if use == "current":
                raise ConfigError(f"{key_id} is the current key of {name}; run `dandyroll keys rotate {name}` first")
            for policy in config.tenants[name].policies:
                if {mark.key for mark in policy.marks if config.settings.has_backend_for(mark)} == {key_id}:
                    remedy = "add one with its current key first"
                    raise ConfigError(f"{name} would have no backend without {key_id}; {remedy}")
        admin.describe_keys(config, {key_id: {"retired": admin.timestamp(config.info_of(key_id).retired)}})
        _withdraw(config, key_id)
    click.echo(f"{key_id} marks nothing more. Keep its file: detection needs it.")


@keys.command("compromise")
@click.argument("key_id", metavar="ID")
@click.option(
    "--since",
    type=_past_time,
    required=True,
    metavar="TIME",
    help="The earliest that it may have leaked: an age (7d), or an ISO date or time.",
)
@config_option
def compromise_key(key_id: str, since: datetime, folder: Path) -> None:
    """Take a leaked key out of use at once. Results under it then say that others could have made the text."""
    with _changing(folder) as config:
        users, info = _key_users(config, key_id, must_exist=True), config.info_of(key_id)
        rekeyed = sorted(name for name, use in users.items() if use == "current")
        new, since = admin.next_key_id(config, _stem(key_id)), min(since, info.compromised or since)
        if rekeyed:
            admin.add_key(config, new, rekeyed)
        _withdraw(config, key_id, replacement=new)
        dates = {"retired": admin.timestamp(info.retired), "compromised": admin.timestamp(since)}
        admin.describe_keys(config, {key_id: dates})
    click.echo(f"{key_id} is compromised since {since:%Y-%m-%d %H:%M} UTC.")
    click.echo("It marks nothing more. Keep its file: detection needs it.")
    if rekeyed:
        click.echo(f"{new} replaces it for {', '.join(rekeyed)}. Their requests get a 503 until a backend has it.")
    marks = (policy.watermark for name in rekeyed for policy in config.tenants[name].policies)
    for mark in dict.fromkeys(mark for mark in marks if mark and mark.key == key_id):
        _show_stock_engine(config, mark.model_copy(update={"key": new}))


@keys.command("rotate-signing")
@config_option
def rotate_signing(folder: Path) -> None:
    """Replace the key that signs seals and results, or make the first. What the old one signed stays good."""
    from dandyroll_gateway.ledger.signing import PRIVATE_FILE, PUBLIC_FILE, rotate_signing_key

    with _changing(folder):
        admin.ignore_secrets(folder)
        (folder / "keys").mkdir(mode=0o700, exist_ok=True)
        rotate_signing_key(folder / "keys")
    click.echo(f"Wrote {folder / 'keys' / PRIVATE_FILE}. Give it and {PUBLIC_FILE} to every replica.")
    click.echo(f"Whoever verifies needs the new {PUBLIC_FILE}, which holds the earlier public keys too.")


def _key_users(config: Config, key_id: str, *, must_exist: bool = False) -> dict[str, str]:
    """Return the tenants that may still mark with a key, and whether it is their `current` key or a `previous` one."""
    if must_exist and key_id not in admin.key_ids(config):  # what was typed is not quoted, as it may be the key itself
        raise ConfigError(f"there is no key of that id in {config.folder / 'keys'}; `dandyroll keys list` shows them")
    return {
        name: "current" if key_id in {each.marks[0].key for each in tenant.policies if each.marks} else "previous"
        for name, tenant in config.active_tenants.items()
        if key_id in tenant.key_ids
    }


def _withdraw(config: Config, key_id: str, replacement: str | None = None) -> None:
    """Take a key out of every policy. Where it is the current key, `replacement` takes its place."""
    for name in _key_users(config, key_id):
        with editing(config.tenant_file(name)) as document:
            for section in (document, *document.get("models", {}).values()):
                if key_id in section.get("previous_keys", ()):
                    section["previous_keys"] = [other for other in section["previous_keys"] if other != key_id]
                if isinstance(mark := section.get("watermark"), dict) and mark.get("key") == key_id:
                    mark["key"] = replacement


def _stem(key_id: str) -> str:
    return re.sub(r"-\d+$", "", key_id)[:40]


@click.group(invoke_without_command=True)
@config_option
@click.option("--tenant", "names", multiple=True, metavar="NAME", help="Whose token it is. A caller's has one.")
@click.option("--all-tenants", is_flag=True, help="It reaches every tenant, later ones too.")
@click.option("--name", help="What records, reports and the log call the token.")
@click.option("--auditor", is_flag=True, help="It reads records and detects, and cannot call models.")
@click.option("--verdicts", is_flag=True, help="For an outsider: it gets verdicts, with no limit, and nothing else.")
@click.option("--proxy", is_flag=True, help="For a gateway in front: it calls as the tenant that a header names.")
@click.option("--tenant-header", metavar="NAME", help="With --proxy.  [default: x-dandyroll-tenant]")
@click.option("--workload-header", metavar="NAME", help="With --proxy.  [default: x-dandyroll-workload]")
@click.option("--user-header", metavar="NAME", help="With --proxy.  [default: x-dandyroll-user]")
def token(folder: Path, **options: Any) -> None:
    """Make a bearer token, or list or revoke them.

    With --tenant and --name, its digest goes into the config, and the token alone to standard output.
    With no option, both are printed and no file changes.
    """
    context, has_options = click.get_current_context(), any(options.values())
    if context.invoked_subcommand:
        if has_options:
            raise click.UsageError(f"put the options after `{context.invoked_subcommand}`")
        context.default_map = {context.invoked_subcommand: {"folder": folder}}
    elif has_options:
        _issue_token(folder, **options)
    else:
        secret = admin.new_token()
        click.echo(f"Token:  {secret}\nDigest: {token_digest(secret)}")


def _issue_token(folder: Path, names: Iterable[str], all_tenants: bool, name: str | None, **options: Any) -> None:
    """Make a token. A caller's or auditor's for one tenant goes into its file, and any other into dandyroll.yaml."""
    names = list(dict.fromkeys(names))
    role, *other_roles = [role for role in SHARED_TOKENS if options[role]] or ["caller"]
    headers = {field: value for field, value in options.items() if field.endswith("_header") and value is not None}
    if not name or bool(names) == all_tenants:
        raise click.UsageError("give --name, and either --tenant or --all-tenants")
    if other_roles or (headers and role != "proxy"):
        raise click.UsageError("give one of --auditor, --verdicts and --proxy at most, and headers only with --proxy")
    if role == "caller" and len(names) != 1:
        raise click.UsageError("only an --auditor, --verdicts or --proxy token can have several tenants")
    secret = admin.new_token()
    entry: dict[str, object] = {"name": name, "digest": token_digest(secret)}
    shared_entry = entry | {"tenants": names or "all", **headers}
    try:  # its model has the rules for the name and for the headers
        settings.TrustedProxy.model_validate(shared_entry)
    except ValidationError as error:
        problem = error.errors()[0]
        option = next((f"--{field}".replace("_", "-") for field in problem["loc"]), None)
        raise click.BadParameter(problem["msg"].removeprefix("Value error, "), param_hint=option) from None
    with _changing(folder) as config:
        for tenant in names:
            config.tenant_file(tenant)  # refuses a misspelt name
        if len(names) == 1 and role in TENANT_TOKENS:
            path, field = _file_of_active(config, names[0]), TENANT_TOKENS[role]
        else:
            path, field, entry = folder / SETTINGS_FILE, SHARED_TOKENS[role], shared_entry
        if any(listed.file == path and listed.token.name == name for listed in config.tokens()):
            raise ConfigError(f"{path} has a token named {name} already; revoke it, or choose another name")
        with editing(path) as document:
            document.setdefault(field, []).append(entry)
        click.echo(secret)
    click.echo(f"Added {name}. The token is shown once; only its digest is kept.", err=True)


@token.command("list")
@config_option
@click.option("--tenant", metavar="NAME", help="Only the tokens that reach this tenant.")
@_format_option
def list_tokens(folder: Path, tenant: str | None, form: str) -> None:
    """Show each token's name, role, tenants and the start of its digest."""
    config = load_config(folder, need="policies")
    if tenant:
        config.tenant_file(tenant)  # a misspelt name must not pass for a tenant with no tokens
    rows = [
        {"name": token.name or None, "role": role, "tenants": names or "all", "digest": token.digest[:SHORT_DIGEST]}
        for token, role, names, *_ in config.tokens()
        if not (tenant and names) or tenant in names
    ]
    _show_rows(rows, form)


@token.command("revoke")
@click.argument("name")
@config_option
@click.option("--tenant", metavar="NAME", help="Needed if several tenants have a token of that name.")
def revoke_token(name: str, folder: Path, tenant: str | None) -> None:
    """Remove a token, by its NAME or by its digest as `list` shows it."""
    with _changing(folder) as config:
        found = [each for each in config.tokens() if each.token.is_called(name)]
        if tenant is not None:
            found = [each for each in found if each.file == config.tenant_paths.get(tenant)]
        if not found:  # what was typed is not quoted, as it may be the token itself
            raise ConfigError("no token has that name or digest; `dandyroll token list` shows them")
        if len(digests := {each.token.digest for each in found}) > 1:
            raise ConfigError(f"{len(digests)} tokens have that name; add --tenant, or give the digest")
        if config.active_tenants:
            _keep_a_caller(config, ending=digests)
        with editing(found[0].file) as document:
            for field in {each.field for each in config.tokens() if each.token.digest in digests}:
                document[field] = [entry for entry in document[field] if _digest_of(entry) not in digests]
    click.echo(f"Revoked {found[0].token.name or 'a token'} of {', '.join(found[0].tenants or ['all tenants'])}.")


def _digest_of(entry: str | dict[str, str]) -> str:
    return (entry if isinstance(entry, str) else entry["digest"]).strip().lower()


def _keep_a_caller(config: Config, ending: set[str]) -> None:
    if not config.has_caller(without=ending):
        raise ConfigError("this ends the last token that may call models, and a config needs one; make another first")


def _changing(folder: Path, need: Need = "policies") -> AbstractContextManager[Config]:
    return admin.changing(folder, click.get_current_context().command_path, need)


def _file_of_active(config: Config, tenant: str) -> Path:
    path = config.tenant_file(tenant)
    if config.tenants[tenant].retired:
        raise ConfigError(f"{tenant} is retired; to bring it back, remove `retired` from {path}")
    return path


def _show_tokens(written: Path, tenant: str, tokens: admin.TenantTokens) -> None:
    click.echo(f"Wrote {written}. These tokens of {tenant} are shown once; only their digests are kept.\n")
    click.echo(f"  Caller token:  {tokens.api}\n  Auditor token: {tokens.auditor}")


def _show_stock_engine(config: Config, mark: Watermark, model: str | None = None) -> None:
    """Say how to start an engine for a new key, if no declared backend can apply it."""
    if not config.settings.has_backend_for(mark):
        click.echo("\nA stock engine has one key. Start one with the new key, and declare it in dandyroll.yaml:\n")
        click.echo(f"  {serve_line(model or 'MODEL', config.folder / 'keys', mark, plugin=False)}")
        click.echo(f"  watermark: {mark.to_json()}\n")


def _show_rows(rows: list[dict[str, Any]], form: str) -> None:
    """Print rows as JSON Lines, or as a table with the fields' names for headings."""
    from rich.console import Console
    from rich.table import Table

    if form == "json":
        click.echo("".join(f"{json.dumps(row)}\n" for row in rows), nl=False)
    elif rows:
        table = Table(*(name.replace("_", " ").capitalize() for name in rows[0]), box=None)
        for row in rows:
            cells = (", ".join(cell) if isinstance(cell, list | tuple) else str(cell or "-") for cell in row.values())
            table.add_row(*cells)
        Console(markup=False, width=160).print(table)
