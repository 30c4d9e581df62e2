"""Check a signed result or a bundle that someone brings."""

import io
from contextlib import suppress
from pathlib import Path

from aiohttp import web
from jinja2 import UndefinedError
from markupsafe import Markup

from dandyroll_gateway.attribution import signing
from dandyroll_gateway.attribution.page import as_section
from dandyroll_gateway.audit.bundle import BundleError, verify_bundle
from dandyroll_gateway.audit.page import report_values
from dandyroll_gateway.console.forms import Form, read_form
from dandyroll_gateway.console.pages import for_auditors, page
from dandyroll_gateway.console.rendering import render
from dandyroll_gateway.gateway import GATEWAY
from dandyroll_gateway.ledger.signing import PublicKeys, SigningError, read_public_keys, trusted_keys
from dandyroll_gateway.proxy.admission import Reservation
from dandyroll_policies.config import Caller

MAX_BYTES = 100 * 10**6
_MAX_RESULT_BYTES, _MOST_SHOWN = 10**7, 50

routes = web.RouteTableDef()


@routes.get("/console/verify")
@for_auditors
async def form(request: web.Request, caller: Caller) -> web.StreamResponse:
    return await page(request, "Verify", "verify.html", finding="", megabytes=MAX_BYTES // 10**6)


@routes.post("/console/verify")
@for_auditors
async def verify(request: web.Request, caller: Caller) -> web.StreamResponse:
    gateway = request.app[GATEWAY]
    async with Reservation(request, caller) as reservation:
        brought = await read_form(request, MAX_BYTES, reservation.hold)
        finding = await gateway.jobs.run(caller.name, _finding, brought, gateway.config.folder / "keys")
    return await page(request, "Verify", "verify.html", finding=finding, megabytes=MAX_BYTES // 10**6)


def _finding(brought: Form, keys_folder: Path) -> Markup:
    signed, text, public_key = map(brought.file, ("signed", "original", "public_key"))
    signer = "the holder of the key that you gave" if public_key else "this gateway"
    try:
        keys = read_public_keys(public_key.data) if public_key else _own_keys(keys_folder)
        if signed and signed.data.startswith(b"PK"):
            report = verify_bundle(io.BytesIO(signed.data), keys)
            return render("verified.html", signer=signer, results=None, engineers_link=None, **report_values(report))
        if not signed or len(signed.data) > _MAX_RESULT_BYTES:
            raise SigningError("expected a bundle, or a file of signed results of at most 10 MB")
        if not (results := [signing.verify_saved(saved, keys) for saved in signing.saved_results(signed.data)]):
            raise SigningError("the file holds no signed result")
        if text:
            digest = text.sha256
            if not (results := [claims for claims in results if claims["sha256"] == digest]):
                raise SigningError("the signature is good, but it is for another text")
        shown = [as_section(claims["result"], None, claims["iat"]) for claims in results[:_MOST_SHOWN]]
    except (SigningError, BundleError) as error:
        return render("unverified.html", problem=str(error))
    except (LookupError, TypeError, ValueError, AttributeError, UndefinedError):  # a stranger's key can sign anything
        return render("unverified.html", problem="what was signed is no result or bundle")
    return render("verified.html", signer=signer, results=shown, count=len(results), with_text=bool(text))


def _own_keys(keys_folder: Path) -> PublicKeys:
    with suppress(SigningError):  # its message names a path
        if keys := trusted_keys(keys_folder):
            return keys
    raise SigningError("this gateway has no signing key, so give the signer's public key")
