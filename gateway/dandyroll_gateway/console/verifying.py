"""Verify signed results and bundles. Its users are outsiders, so it needs no sign-in."""

import io
import re
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import NamedTuple
from zipfile import BadZipFile, ZipFile

import msgspec
from aiohttp import web
from jinja2 import UndefinedError
from markupsafe import Markup

from dandyroll_gateway.attribution.page import as_section
from dandyroll_gateway.attribution.result import Result
from dandyroll_gateway.attribution.signed import SignedResult, about, read_signed, what_is_shown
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
from dandyroll_gateway.ledger.connection import FAILURES
from dandyroll_gateway.ledger.signing import PublicKeys, SigningError, public_pem, read_public_keys, trusted_keys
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


@dataclass
class _Verification:
    keys: PublicKeys
    most_unpacked: int
    results: list[tuple[str, SignedResult]] = field(default_factory=list)
    """Each good result, with the name of its file."""
    texts: dict[str, str] = field(default_factory=dict)
    """By digest, the name of each text that a result is about."""
    reports: list[tuple[str, Markup]] = field(default_factory=list)

    def check_signed(self, file: File) -> _Account | None:
        """Check a bundle or a file of results. Return None for any other file, which may be a result's text."""
        try:
            if (unpacked := _bundle_size(file)) is not None:
                return self._check_bundle(file, unpacked)
            if len(file.data) > _MAX_RESULT_BYTES or not _SIGNATURE.search(file.data):
                return None
            found = read_signed(file.data, self.keys)
        except (SigningError, BundleError) as error:
            return _Account(file.name, False, _sentence(error))
        self.results += [(file.name, signed) for signed in found]
        return _Account(file.name, True, f"{words.counted(len(found), 'result')} with a good signature.")

    def _check_bundle(self, file: File, unpacked: int) -> _Account:
        if unpacked > self.most_unpacked:
            raise BundleError("it is too large for this page; `dandyroll verify` takes any size")
        report = verify_bundle(io.BytesIO(file.data), self.keys).report
        self.reports.append((file.name, render("findings.html", engineers_link=None, **report_values(report))))
        if not all(found.acknowledged for found in report.tampering):
            return _Account(file.name, False, "The bundle is as it was signed, but its records had been tampered with.")
        if report.tampering:
            return _Account(file.name, True, "A bundle with a good signature. Its report shows an acknowledged loss.")
        return _Account(file.name, True, f"A bundle with a good signature: {words.verified(report)}.")

    def check_text(self, file: File) -> _Account:
        digest = file.sha256
        if names := [name for name, signed in self.results if signed.claims.sha256 == digest]:
            self.texts[digest] = file.name
            return _Account(file.name, True, f"The very text that {names[0]} is about.")
        finding = "It is no signed result or bundle, and no good result came with it."
        if file.data.lstrip().startswith(b"-----BEGIN PUBLIC KEY"):
            finding = "A key is not trusted just because it came with the files. Give it as the signer's key."
        elif any(_is_of_a_part(signed, file) for _, signed in self.results):
            finding = (
                "A result for a row or a group is signed for its own text, not for the whole file. Leave the file out."
            )
        elif self.results:
            try:
                about([signed for _, signed in self.results[:_MOST_SHOWN]], file.data)
            except SigningError as error:
                finding = _sentence(error)
        return _Account(file.name, False, finding)

    def section(self, number: int, name: str, signed: SignedResult) -> Markup:
        """Render a result under the names of its file and its text, with what its signature shows."""
        text = self.texts.get(signed.claims.sha256)
        title = f"{name}, about {text or signed.result.source or 'a text'}{'' if text else ' (not given)'}"
        shown = Markup().join(map(Markup("<li>{}</li>").format, what_is_shown(signed, with_text=bool(text))))
        result = msgspec.structs.replace(signed.result, source=title)
        return as_section(result, None, number, examined=signed.time, more=Markup("<ul>{}</ul>").format(shown))


def _finding(files: list[File], keys: bytes, signer: str, most_unpacked: int) -> Markup:
    """Account for every file. The whole is genuine only if each is signed, or is the text of a signed result."""
    verification = _Verification(read_public_keys(keys), most_unpacked)
    try:
        signed = [verification.check_signed(file) for file in files]
        accounts = [account or verification.check_text(file) for file, account in zip(files, signed, strict=True)]
        results, texts = verification.results, verification.texts
        results.sort(key=lambda item: item[1].claims.sha256 not in texts)
        shown = [verification.section(number, *item) for number, item in enumerate(results[:_MOST_SHOWN], start=1)]
    except (LookupError, TypeError, ValueError, ArithmeticError, UndefinedError):  # a stranger's key can sign anything
        raise ApiError(400, "invalid_form", "what was signed is no result or bundle.", param="files") from None
    values = {"results": shown, "count": len(results), "reports": verification.reports}
    without_text = sum(signed.claims.sha256 not in texts for _, signed in results)
    return render("verified.html", accounts=accounts, signer=signer, without_text=without_text, **values)


def _is_of_a_part(signed: SignedResult, file: File) -> bool:
    result = signed.result
    return (result.source or "").startswith(f"{file.name}:") or (isinstance(result, Result) and bool(result.group))


def _sentence(error: Exception) -> str:
    message = str(error)
    return f"{message[:1].upper()}{message[1:]}."


def _bundle_size(file: File) -> int | None:
    """Return the unpacked size of a bundle, or None for any other file. A Word file is a zip too."""
    with suppress(BadZipFile), ZipFile(io.BytesIO(file.data)) as zipped:
        if MANIFEST in zipped.namelist():
            return sum(member.file_size for member in zipped.infolist())
    return None
