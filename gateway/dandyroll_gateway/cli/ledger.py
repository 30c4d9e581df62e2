"""`dandyroll ledger`: acknowledge findings, and run maintenance at once."""

import getpass
from pathlib import Path

import click

from dandyroll_gateway.cli._common import config_option
from dandyroll_gateway.ledger import signing
from dandyroll_gateway.ledger.maintenance.maintainer import Maintainer, acknowledge
from dandyroll_gateway.ledger.reading.reader import Reader
from dandyroll_gateway.ledger.records.selection import Selection
from dandyroll_gateway.ledger.storage.connection import redis_url
from dandyroll_policies.config import load_config


@click.group("ledger")
def command() -> None:
    """Bring the ledger back to health."""


def _text(context: click.Context, parameter: click.Parameter, text: str | None) -> str | None:
    if text is not None and not (text.strip() and text.isprintable() and len(text) <= 500):
        raise click.BadParameter("expected one line of up to 500 characters")
    return text and text.strip()


@command.command("acknowledge")
@config_option
@click.option("--reason", required=True, callback=_text, metavar="TEXT", help="Why the ledger differs from its seals.")
@click.option("--by", callback=_text, metavar="NAME", help="Who acknowledges it.  [default: your login name]")
@click.option("--tenant", "tenants", multiple=True, metavar="NAME", help="Only this tenant. It can be repeated.")
def acknowledge_findings(folder: Path, reason: str, by: str | None, tenants: tuple[str, ...]) -> None:
    """Check every record, and sign the present findings as known.

    The audit then exits with 0, and still shows them, with your name and reason. A later change is a new finding.
    """
    from dandyroll_gateway.audit import gather, service, words

    try:
        by = by or getpass.getuser()
    except (KeyError, OSError):
        raise click.UsageError("This user has no login name; give --by.") from None
    config = load_config(folder, need="settings")
    with redis_url(folder, config.settings) as url, service.opened(service.Source.of(config, url)) as (client, site):
        key = signing.read_signing_key(folder / "keys")
        found = acknowledge(Reader(client, Selection(tenants), site, scan=True), key, by, reason)
    for finding in gather.published(found):
        click.echo(words.printable(words.tampering(finding)))
    click.echo(f"Acknowledged by {by}." if found else "There is nothing to acknowledge.")


@command.command()
@config_option
def maintain(folder: Path) -> None:
    """Do now what a running gateway does in the background, until nothing is left.

    It brings the totals up to date, archives and deletes what is due, and signs everything with the newest key.
    """
    config = load_config(folder)
    with redis_url(folder, config.settings) as url:
        maintainer = Maintainer(config, url)
        while maintainer.round(leased=False):
            pass
    if problems := maintainer.problems:
        raise click.ClickException("; ".join(f"{task or 'Redis'}: {cause}" for task, cause in problems.items()))
    click.echo("The ledger is up to date.")
