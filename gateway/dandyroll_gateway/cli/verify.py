import io
import sys
from typing import Any, BinaryIO

import click

from dandyroll_gateway.cli.audit import TAMPERED

_FILE = click.File("rb")


@click.command()
@click.argument("results", type=_FILE, metavar="FILE")
@click.option("--public-key", required=True, type=_FILE, metavar="PEM", help="The signer's keys/signing.pub.")
@click.option("--text", type=_FILE, metavar="FILE", help="Also check that a result is about this file.")
@click.option("--format", "form", type=click.Choice(["table", "json"]), help="json prints what was signed.")
def command(results: BinaryIO, public_key: BinaryIO, text: BinaryIO | None, form: str | None) -> None:
    """Check an audit bundle or signed detection results, and say what they show.

    FILE is a zip from `audit --bundle`; then the exit status is 4 if it or its ledger was tampered with.
    Or it holds the output of `detect --sign` or of the HTTP route, or bare signatures, one a line.
    """
    import msgspec

    from dandyroll_gateway.attribution import signed, wording
    from dandyroll_gateway.ledger.signing import SigningError, read_public_keys

    try:
        keys, start = read_public_keys(public_key.read()), results.read(2)
        if start == b"PK":
            if text:
                raise click.UsageError("--text is for a detection result; a bundle holds no text.")
            _verify_bundle(results if results.seekable() else io.BytesIO(start + results.read()), keys)
            return
        verified = signed.read_signed(start + results.read(), keys)
        verified = signed.about(verified, text.read()) if text else verified
    except SigningError as error:
        raise click.ClickException(str(error)) from None
    for each in verified:
        if form == "json":
            click.echo(msgspec.json.encode(each.claims))
        else:
            click.echo("\n".join([wording.as_lines(each.result), *signed.what_is_shown(each, with_text=bool(text))]))
    click.echo(f"Good signature{'s' * (len(verified) > 1)}{', for this text' * bool(text)}.", err=True)


def _verify_bundle(file: BinaryIO, keys: Any) -> None:
    from dandyroll_gateway.audit.bundle import BundleError, verify_bundle
    from dandyroll_gateway.audit.render import as_table
    from dandyroll_gateway.audit.words import verified

    try:
        report = verify_bundle(file, keys).report
    except BundleError as error:
        click.echo(f"Bad bundle: {error}.", err=True)
        sys.exit(TAMPERED)
    click.echo(as_table(report), nl=False)
    if any(not found.acknowledged for found in report.tampering):
        click.echo("The bundle is as it was signed, but its ledger had been tampered with.", err=True)
        sys.exit(TAMPERED)
    click.echo(f"Good bundle: {verified(report)}.", err=True)
