"""`dandyroll verify`: check an audit bundle or signed results."""

import io
import sys
from pathlib import Path
from typing import BinaryIO

import click
import msgspec

from dandyroll_engine import ExplainedError
from dandyroll_engine.keys import read_key_file
from dandyroll_gateway.attribution import evidence
from dandyroll_gateway.attribution.render import as_lines
from dandyroll_gateway.audit.bundle import BundleError, public_keys, verify_bundle
from dandyroll_gateway.audit.render import as_table
from dandyroll_gateway.audit.words import printable, verified
from dandyroll_gateway.cli._detecting import open_scorer
from dandyroll_gateway.cli.audit import TAMPERED
from dandyroll_gateway.ledger.signing import PublicKeys, read_public_keys, read_verified
from dandyroll_gateway.ledger.storage.key_history import Commitment

_FILE = click.File("rb")
_KEY_FILE = click.Path(exists=True, dir_okay=False, path_type=Path)


@click.command()
@click.argument("file", type=_FILE)
@click.option("--public-key", type=_FILE, metavar="PEM", help="The signer's keys/signing.pub.  [default: --bundle's]")
@click.option("--text", type=_FILE, metavar="FILE", help="Also check that a result is about this file.")
@click.option("--bundle", type=_FILE, metavar="FILE", help="An older bundle or list with the key's commitment.")
@click.option("--key", type=_KEY_FILE, metavar="FILE", help="The watermark key: repeat the detection on --text.")
@click.option("--tokenizer", metavar="NAME", help="With --key, in place of the one that the result names.")
@click.option("--scorer", metavar="MODEL", help="With --key: a model, for a find that needed re-scoring.")
@click.option("--format", "form", type=click.Choice(["table", "json"]), help="json prints what was signed.")
def command(
    file: BinaryIO, public_key: BinaryIO | None, text: BinaryIO | None, bundle: BinaryIO | None, key: Path | None,
    tokenizer: str | None, scorer: str | None, form: str | None,
) -> None:  # fmt: skip
    """Check an audit bundle or signed detection results, and say what they show.

    FILE is a zip from `audit --bundle`; then the exit status is 4 if it or its ledger was tampered with.
    Or it holds the output of `detect --sign` or of an HTTP route, or bare signatures, one a line;
    then the exit status is 1 if any check fails.
    """
    file, is_bundle = _seekable(file)
    if is_bundle and (text or bundle or key):
        raise click.UsageError("--text, --bundle and --key are for a detection result, and FILE is a bundle.")
    if (key and not text) or ((tokenizer or scorer) and not key):
        raise click.UsageError("--key needs --text, and --tokenizer and --scorer need --key.")
    holds = True
    try:
        keys, commitments = read_public_keys(public_key.read()) if public_key else None, None
        if bundle:
            keys, commitments = _commitments(bundle, keys)
        if not keys:
            raise click.UsageError("give the signer's --public-key, or check a result against an older --bundle.")
        if is_bundle:
            _verify_bundle(file, keys)
            return
        results, data = evidence.read_signed(file.read(), keys), text.read() if text else b""
        for each in evidence.about(results, data) if text else results:
            if key:
                secret, model = read_key_file(key), open_scorer(scorer)
                checks = evidence.reproduce(each, data, secret, commitments, tokenizer=tokenizer, scorer=model)
            else:
                checks = [] if commitments is None else [evidence.check_commitment(each, commitments)]
            holds = holds and all(check.holds for check in checks)
            lines = evidence.what_is_shown(each, with_text=bool(text), with_key=bool(key))
            lines += (f"{'Confirmed' if check.holds else 'NOT CONFIRMED'}: {check.finding}" for check in checks)
            click.echo(msgspec.json.encode(each.claims) if form == "json" else as_lines(each.result))
            click.echo("\n".join(map(printable, lines)), err=form == "json")
    except BundleError as error:
        click.echo(f"Bad bundle: {error}.", err=True)
        sys.exit(TAMPERED)
    except ExplainedError as error:
        raise click.ClickException(printable(str(error))) from None
    if not holds:
        raise click.ClickException("the signature is good, but the result is not confirmed")
    click.echo(f"Good signature{'s' if len(results) > 1 else ''}{', for this text' if text else ''}.", err=True)


def _seekable(file: BinaryIO) -> tuple[BinaryIO, bool]:
    """Return a file that can be read twice, even from a pipe, and whether it is a zip."""
    file = file if file.seekable() else io.BytesIO(file.read())
    start = file.read(2)
    file.seek(0)
    return file, start == b"PK"


def _commitments(file: BinaryIO, keys: PublicKeys | None) -> tuple[PublicKeys | None, list[Commitment]]:
    """Check an older bundle or list of commitments. Without `keys`, the bundle's own are trusted."""
    file, is_bundle = _seekable(file)
    if is_bundle:
        keys = keys or public_keys(file)
        return keys, verify_bundle(file, keys).commitments
    tokens = file.read().removeprefix(b"\xef\xbb\xbf").split()
    return keys, [read_verified(token, Commitment, keys) for token in tokens] if keys else []


def _verify_bundle(file: BinaryIO, keys: PublicKeys) -> None:
    report = verify_bundle(file, keys).report
    click.echo(as_table(report), nl=False)
    if any(not found.acknowledged for found in report.tampering):
        click.echo("The bundle is as it was signed, but its ledger had been tampered with.", err=True)
        sys.exit(TAMPERED)
    click.echo(f"Good bundle: {verified(report)}.", err=True)
