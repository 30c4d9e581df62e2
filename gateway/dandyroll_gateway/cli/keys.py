import json
from datetime import UTC, datetime, timedelta
from itertools import zip_longest
from pathlib import Path
from typing import TYPE_CHECKING, Any

import click

from dandyroll_gateway.cli._common import (
    FOLDER,
    config_option,
    config_to_edit,
    format_option,
    open_ledger,
    show_rows,
    show_stock_engine,
)

if TYPE_CHECKING:
    from dandyroll_gateway.ledger.store import Served
    from dandyroll_policies.config import Config


@click.group()
def command() -> None:
    """Make, list, rotate and retire watermark keys, or declare one compromised."""


@command.command()
@click.argument("key_id", metavar="ID")
@config_option
@click.option("--keys", type=FOLDER, metavar="DIR", help="A folder of keys, in place of the config's.")
def new(key_id: str, folder: Path, keys: Path | None) -> None:
    """Write a random key, for a tenant's file to name."""
    from dandyroll_engine.keys import create_key
    from dandyroll_policies.admin import add_key
    from dandyroll_policies.config import SETTINGS_FILE

    if keys:
        keys.mkdir(mode=0o700, parents=True, exist_ok=True)
    if keys or not (folder / SETTINGS_FILE).exists():
        path = create_key(keys or folder / "keys", key_id)
    else:
        with config_to_edit(folder, need="settings") as config:  # a tenant may name the key already
            path = add_key(config, key_id)
    click.echo(f"Wrote {path}.")


@command.command("list")
@config_option
@format_option
def list_keys(folder: Path, form: str) -> None:
    """Show each key's state and dates, and every configuration that was served under it. Never the secret."""
    from dandyroll_gateway.ledger.key_history import read_commitments
    from dandyroll_gateway.ledger.store import read_served
    from dandyroll_policies.config import load_config

    config = load_config(folder, need="policies")
    with open_ledger(folder) as client:
        served, commitments = read_served(client), read_commitments(client)
    key_ids = sorted({*config.keys, *config.key_info, *(use.watermark.key for use in served)})
    rows = [_row(config, key_id, served, commitments) for key_id in key_ids]
    show_rows(rows if form == "json" else [line for row in rows for line in _table_lines(row)], form)


def _row(config: "Config", key_id: str, served: list["Served"], commitments: dict[str, bytes]) -> dict[str, Any]:
    from dandyroll_engine.keys import commitment_of
    from dandyroll_policies.admin import key_users

    users, info = key_users(config, key_id), config.info_of(key_id)
    uses = [use for use in served if use.watermark.key == key_id]
    commitment = commitment_of(key_id, config.keys[key_id]) if key_id in config.keys else ""
    state = min(users.values(), default="retired" if uses or info.retired else "unused")
    return {
        "key": key_id,
        "state": "file missing" if key_id not in config.keys else "compromised" if info.compromised else state,
        **info.model_dump(mode="json"),
        "tenants": sorted({*users, *info.tenants}),
        "commitment": commitment or None,
        "committed": commitment in commitments,
        "served": list(map(_as_json, uses)),
    }


def _table_lines(row: dict[str, Any]) -> list[dict[str, Any]]:
    headings = "tenant", "model", "scheme", "first_served", "last_served"
    uses = [
        (use["tenant"], use["model"], use["watermark"]["scheme"], use["first"][:10], use["last"][:10])
        for use in row["served"]
    ]
    return [
        {"key": row["key"], "state": row["state"], **dict(zip_longest(headings, use))}
        for use in uses or [(row["tenants"],)]
    ]


def _as_json(use: "Served") -> dict[str, Any]:
    first, last = (datetime.fromtimestamp(time, UTC).isoformat(timespec="seconds") for time in (use.first, use.last))
    return use._asdict() | {"watermark": json.loads(use.watermark.to_json()), "first": first, "last": last}


@command.command()
@click.argument("tenant")
@config_option
@click.option("--model", help="Rotate the key of this model's override.")
def rotate(tenant: str, folder: Path, model: str | None) -> None:
    """Give a tenant a new key. The old one serves until a backend has the new."""
    from dandyroll_policies.admin import rotate_key
    from dandyroll_policies.config import load_config

    with config_to_edit(folder) as config:
        old, key_id = rotate_key(config, tenant, model)
    config = load_config(folder, need="settings")
    click.echo(f"{tenant} now marks with {key_id}, and with {old} only where no backend has {key_id}.")
    show_stock_engine(config, config.tenants[tenant].policy_for(model or "").watermark, model)
    click.echo(f"Once every backend has it, run: dandyroll keys retire {old}")


@command.command()
@click.argument("key_id", metavar="ID")
@config_option
def retire(key_id: str, folder: Path) -> None:
    """Stop marking with a previous key. Its file stays, for detection."""
    from dandyroll_policies.admin import retire_key

    with config_to_edit(folder) as config:
        retire_key(config, key_id)
    click.echo(f"{key_id} marks nothing more. Keep its file: detection needs it.")


def _past_time(text: str) -> datetime:
    from dandyroll_policies.files import parse_duration, parse_time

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


@command.command()
@click.argument("key_id", metavar="ID")
@click.option(
    "--since",
    type=_past_time,
    required=True,
    metavar="TIME",
    help="The earliest that it may have leaked: an age (7d), or an ISO date or time.",
)
@config_option
def compromise(key_id: str, since: datetime, folder: Path) -> None:
    """Take a leaked key out of use at once. Results under it then say that others could have made the text."""
    from dandyroll_policies.admin import compromise_key
    from dandyroll_policies.config import load_config

    with config_to_edit(folder) as config:
        new_id = compromise_key(config, key_id, since)
    config = load_config(folder, need="settings")
    click.echo(f"{key_id} is compromised since {config.info_of(key_id).compromised:%Y-%m-%d %H:%M} UTC.")
    click.echo("It marks nothing more. Keep its file: detection needs it.")
    if new_id:
        tenants = config.info_of(new_id).tenants
        click.echo(f"{new_id} replaces it for {', '.join(tenants)}. Their requests get a 503 until a backend has it.")
        marks = (policy.watermark for name in tenants for policy in config.tenants[name].policies)
        for mark in dict.fromkeys(mark for mark in marks if mark and mark.key == new_id):
            show_stock_engine(config, mark)


@command.command("rotate-signing")
@config_option
def rotate_signing(folder: Path) -> None:
    """Replace the key that signs seals and results, or make the first. What the old one signed stays good."""
    from dandyroll_gateway.ledger.signing import PRIVATE_FILE, PUBLIC_FILE, SigningError, rotate_signing_key
    from dandyroll_policies.admin import ignore_secrets

    with config_to_edit(folder):
        ignore_secrets(folder)
        (keys := folder / "keys").mkdir(mode=0o700, exist_ok=True)
        try:
            rotate_signing_key(keys)
        except SigningError as error:
            raise click.ClickException(str(error)) from None
    click.echo(f"Wrote {keys / PRIVATE_FILE}. Give it and {PUBLIC_FILE} to every replica.")
    click.echo(f"Whoever verifies needs the new {PUBLIC_FILE}, which holds the earlier public keys too.")
