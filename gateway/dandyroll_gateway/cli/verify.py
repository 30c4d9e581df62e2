import hashlib
from typing import Any, BinaryIO

import click


@click.command()
@click.argument("results", type=click.File("rb"), metavar="FILE")
@click.option(
    "--public-key", required=True, type=click.File("rb"), metavar="PEM", help="The signer's keys/signing.pub."
)
@click.option("--text", type=click.File("rb"), metavar="FILE", help="Also check that a result is about this file.")
def command(results: BinaryIO, public_key: BinaryIO, text: BinaryIO | None) -> None:
    """Check signed detection results, and print what was signed.

    FILE holds the output of `detect --sign` or of the HTTP route, or bare signatures, one a line.
    """
    import json

    from dandyroll_gateway.detection import signing

    try:
        key = signing.read_public_key(public_key.read())
        verified = [signing.verify_saved(saved, key) for saved in _saved(results.read())]
    except signing.SigningError as error:
        raise click.ClickException(str(error)) from None
    if not verified:
        raise click.ClickException("the file holds no signed result")
    if text:
        digest = hashlib.sha256(text.read()).hexdigest()
        if not (verified := [claims for claims in verified if claims["sha256"] == digest]):
            raise click.ClickException("the signature is good, but it is for another text")
    for claims in verified:
        click.echo(json.dumps(claims))
    click.echo(f"Good signature{'s' * (len(verified) > 1)}{', for this text' * bool(text)}.", err=True)


def _saved(data: bytes) -> list[Any]:
    """One JSON object, however it is laid out, or one result a line."""
    import json

    try:
        content = data.decode("utf-8-sig")
        try:
            return [json.loads(content)]
        except ValueError:
            lines = filter(None, map(str.strip, content.split("\n")))
            return [json.loads(line) if line[0] == "{" else line for line in lines]
    except (ValueError, RecursionError):
        raise click.ClickException("expected JSON Lines or signatures, in UTF-8") from None
