"""Verify signed results and bundles. Its users are outsiders, so it needs no sign-in."""

import io
import re
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple
from zipfile import BadZipFile, ZipFile

import msgspec
from aiohttp import web
from jinja2 import UndefinedError
from markupsafe import Markup

from dandyroll_gateway.attribution.evidence import SignedResult, about, read_signed, what_is_shown
from dandyroll_gateway.attribution.render import as_section
from dandyroll_gateway.attribution.result import Result
from dandyroll_gateway.audit import words
from dandyroll_gateway.audit.bundle import MANIFEST, BundleError, verify_bundle
from dandyroll_gateway.audit.html import report_values
from dandyroll_gateway.console.pages import (
    MAX_VISITOR_BYTES,
    SESSION_COOKIE,
    VISITOR,
    Form,
    for_anyone,
    page,
    take_turn,
)
from dandyroll_gateway.console.rendering import render
from dandyroll_gateway.console.sessions import session_ended, signed_in
from dandyroll_gateway.documents.files import File
from dandyroll_gateway.gateway import GATEWAY
from dandyroll_gateway.ledger.signing import PublicKeys, SigningError, public_pem, read_public_keys, trusted_keys
from dandyroll_gateway.ledger.storage.connection import FAILURES
from dandyroll_gateway.wire.errors import ApiError

MAX_BYTES, VISITORS_PER_MINUTE = 100 * 10**6, 30
_MAX_RESULT_BYTES, _MOST_SHOWN = 10**7, 50
_MAX_EXPANSION = 50
"""A bundle may unpack to this many times the limit on uploads."""
_SIGNATURE = re.compile(rb"eyJ[\w-]{8,200}\.eyJ")

routes = web.RouteTableDef()


@routes.get("/console/verify")
@routes.post("/console/verify")
@for_anyone
async def verify(request: web.Request) -> web.StreamResponse:
    gateway, caller, finding = request.app[GATEWAY], VISITOR, Markup()
    with suppress(ApiError, *FAILURES):  # this page needs neither Redis nor the issuer
        caller = await signed_in(request) or VISITOR
    limit = MAX_BYTES if caller.may_audit else MAX_VISITOR_BYTES
    with (form := Form()).catching(request):
        if request.method == "POST":
            async with form.received(request, caller, limit):
                if not (files := [file for name in form.files if name != "public_key" for file in form.files[name]]):
                    raise ApiError(400, "invalid_form", "no file was chosen.", param="files")
                keys = _keys(form.files.get("public_key", []), gateway.config.folder / "keys")
                if not caller.may_audit:
                    await take_turn(request, ":verify", VISITORS_PER_MINUTE)
                signer = "the holder of the key that you gave" if "public_key" in form.files else "this gateway"
                finding = await gateway.jobs.run(caller.name, _finding, files, keys, signer, limit * _MAX_EXPANSION)
    if form.error and form.error.code == "body_too_large" and caller is VISITOR and SESSION_COOKIE in request.cookies:
        form.error = session_ended()  # the page that sent this promised an auditor's limit
    return await page(request, "Verify", "verify.html", form, finding=finding, megabytes=limit // 10**6)


def _keys(given: list[File], folder: Path) -> bytes:
    """Return the public keys to trust, in PEM: those given, or else the gateway's own."""
    problem = (
        "this is no Ed25519 public key in PEM." if given else "this gateway has no signing key, so give the signer's."
    )
    with suppress(SigningError):  # its message names a path
        if keys := read_public_keys(b"".join(file.data for file in given)) if given else trusted_keys(folder):
            return public_pem(keys)
    raise ApiError(400, "invalid_form", problem, param="public_key")


class _Account(NamedTuple):
    """What was found of one file."""

    name: str
    is_good: bool
    finding: str
    results: Sequence[SignedResult] = ()
    report: Markup | None = None


def _finding(files: list[File], keys: bytes, signer: str, most_unpacked: int) -> Markup:
    """Account for every file. The whole is genuine only if each is signed, or is the text of a signed result."""
    trusted = read_public_keys(keys)
    try:
        checked = [(file, _check_signed(file, trusted, most_unpacked)) for file in files]
        results = [(file.name, signed) for file, account in checked if account for signed in account.results]
        accounts = [account or _check_text(file, results) for file, account in checked]
        texts = {file.sha256: file.name for file, account in checked if not account}
        shown = sorted(results, key=lambda item: item[1].claims.sha256 not in texts)[:_MOST_SHOWN]
        sections = [_section(number, *item, texts) for number, item in enumerate(shown, start=1)]
    except (LookupError, TypeError, ValueError, ArithmeticError, UndefinedError):  # a stranger's key can sign anything
        raise ApiError(400, "invalid_form", "what was signed is no result or bundle.", param="files") from None
    without_text = sum(signed.claims.sha256 not in texts for _, signed in results)
    values = {"results": sections, "count": len(results), "without_text": without_text}
    return render("verified.html", accounts=accounts, signer=signer, **values)


def _check_signed(file: File, keys: PublicKeys, most_unpacked: int) -> _Account | None:
    """Check a bundle or a file of results. Return None for any other file, which may be a result's text."""
    try:
        if _is_bundle(file, most_unpacked):
            return _check_bundle(file, keys)
        if len(file.data) > _MAX_RESULT_BYTES or not _SIGNATURE.search(file.data):
            return None
        found = read_signed(file.data, keys)
    except (SigningError, BundleError) as error:
        return _Account(file.name, False, _sentence(error))
    return _Account(file.name, True, f"{words.counted(len(found), 'result')} with a good signature.", found)


def _is_bundle(file: File, most_unpacked: int) -> bool:
    """Tell a bundle from other zips, such as Word files. One that would unpack to too much is refused."""
    with suppress(BadZipFile), ZipFile(io.BytesIO(file.data)) as zipped:
        if MANIFEST in zipped.namelist():
            if sum(member.file_size for member in zipped.infolist()) > most_unpacked:
                raise BundleError("it is too large for this page; `dandyroll verify` takes any size")
            return True
    return False


def _check_bundle(file: File, keys: PublicKeys) -> _Account:
    report = verify_bundle(io.BytesIO(file.data), keys).report
    if not (is_good := all(found.acknowledged for found in report.tampering)):
        finding = "The bundle is as it was signed, but its records had been tampered with."
    elif report.tampering:
        finding = "A bundle with a good signature. Its report shows an acknowledged loss."
    else:
        finding = f"A bundle with a good signature: {words.verified(report)}."
    html = render("findings.html", engineers_link=None, **report_values(report))
    return _Account(file.name, is_good, finding, report=html)


def _check_text(file: File, results: list[tuple[str, SignedResult]]) -> _Account:
    """Look for a result that is about this file. Each result comes with the name of its own file."""
    digest = file.sha256
    if names := [name for name, signed in results if signed.claims.sha256 == digest]:
        return _Account(file.name, True, f"The very text that {names[0]} is about.")
    finding = "It is no signed result or bundle, and no good result came with it."
    if file.data.lstrip().startswith(b"-----BEGIN PUBLIC KEY"):
        finding = "A key is not trusted just because it came with the files. Give it as the signer's key."
    elif any(_is_of_a_part(signed, file) for _, signed in results):
        finding = (
            "A result for a row or a group is signed for its own text, not for the whole file. Leave the file out."
        )
    elif results:
        try:
            about([signed for _, signed in results[:_MOST_SHOWN]], file.data)
        except SigningError as error:
            finding = _sentence(error)
    return _Account(file.name, False, finding)


def _section(number: int, name: str, signed: SignedResult, texts: dict[str, str]) -> Markup:
    """Render a result under the names of its file and its text. `texts` has the names of texts, by their hash."""
    text = texts.get(signed.claims.sha256)
    title = f"{name}, about {text or signed.result.source or 'a text'}{'' if text else ' (not given)'}"
    shown = Markup().join(map(Markup("<li>{}</li>").format, what_is_shown(signed, with_text=bool(text))))
    result = msgspec.structs.replace(signed.result, source=title)
    return as_section(result, None, number, examined=signed.time, more=Markup("<ul>{}</ul>").format(shown))


def _is_of_a_part(signed: SignedResult, file: File) -> bool:
    result = signed.result
    return (result.source or "").startswith(f"{file.name}:") or (isinstance(result, Result) and bool(result.group))


def _sentence(error: Exception) -> str:
    message = str(error)
    return f"{message[:1].upper()}{message[1:]}."
