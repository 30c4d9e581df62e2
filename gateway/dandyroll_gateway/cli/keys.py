import json
from datetime import UTC, datetime
from itertools import zip_longest
from pathlib import Path
from typing import TYPE_CHECKING, Any

import click

from dandyroll_gateway.cli._common import FOLDER, config_option, config_to_edit, format_option, open_ledger, show_rows

if TYPE_CHECKING:
    from dandyroll_gateway.ledger.store import Served


@click.group()
def command() -> None:
    """Make, list, rotate and retire watermark keys."""


@command.command()
@click.argument("key_id", metavar="ID")
@config_option
@click.option("--keys", type=FOLDER, metavar="DIR", help="A folder of keys, in place of the config's.")
def new(key_id: str, folder: Path, keys: Path | None) -> None:
    """Write a random key, for a tenant's file to name."""
    from dandyroll_engine.keys import create_key

    if keys:
        keys.mkdir(mode=0o700, parents=True, exist_ok=True)
    click.echo(f"Wrote {create_key(keys or folder / 'keys', key_id)}.")


@command.command("list")
@config_option
@format_option
def list_keys(folder: Path, form: str) -> None:
    """Show each key's state, and every configuration that was served under it. Never the secret."""
    from dandyroll_gateway.ledger.store import read_served
    from dandyroll_policies.config import load_config
    from dandyroll_policies.editing import key_users

    config = load_config(folder)
    with open_ledger(folder) as client:
        served = read_served(client)
    rows: list[dict[str, Any]] = []
    for key_id in sorted({*config.keys, *(use.watermark.key for use in served)}):
        users, uses = key_users(config, key_id), [_as_json(use) for use in served if use.watermark.key == key_id]
        state = (
            min(users.values(), default="retired" if uses else "unused") if key_id in config.keys else "file missing"
        )
        rows.append({"key": key_id, "state": state, "tenants": sorted(users), "served": uses})
    show_rows(rows if form == "json" else [line for row in rows for line in _table_lines(row)], form)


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
    from dandyroll_gateway.vllm.command_line import serve_line
    from dandyroll_policies import editing
    from dandyroll_policies.config import load_config

    with config_to_edit(folder) as config:
        old, key_id = editing.rotate(config, tenant, model)
    config = load_config(folder)
    click.echo(f"{tenant} now marks with {key_id}, and with {old} only where no backend has {key_id}.")
    mark = config.tenants[tenant].policy_for(model or "").watermark
    if mark and any(backend.watermark and backend.watermark.key == old for backend in config.settings.backends):
        click.echo("Start a stock engine with the new key, and list it in dandyroll.yaml:")
        click.echo(f"  {serve_line(model or 'MODEL', folder / 'keys', mark, plugin=False)}")
        click.echo(f"  watermark: {mark.to_json()}")
    click.echo(f"Once every backend has it, run: dandyroll keys retire {old}")


@command.command()
@click.argument("key_id", metavar="ID")
@config_option
def retire(key_id: str, folder: Path) -> None:
    """Stop marking with a previous key. Its file stays, for detection."""
    from dandyroll_policies import editing

    with config_to_edit(folder) as config:
        editing.retire(config, key_id)
    click.echo(f"{key_id} marks nothing more. Keep its file: detection needs it.")


@command.command("rotate-signing")
@config_option
def rotate_signing(folder: Path) -> None:
    """Replace the key that signs seals and results, or make the first. What the old one signed stays good."""
    from dandyroll_gateway.ledger.signing import PRIVATE_FILE, PUBLIC_FILE, SigningError, rotate_signing_key

    with config_to_edit(folder):
        (keys := folder / "keys").mkdir(mode=0o700, exist_ok=True)
        try:
            rotate_signing_key(keys)
        except SigningError as error:
            raise click.ClickException(str(error)) from None
    click.echo(f"Wrote {keys / PRIVATE_FILE}. Give it and {PUBLIC_FILE} to every replica.")
    click.echo(f"Whoever verifies needs the new {PUBLIC_FILE}, which holds the earlier public keys too.")
