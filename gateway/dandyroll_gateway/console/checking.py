"""Check a text: in full for an auditor, and for the verdict alone on a tenant's public page."""

import asyncio
import base64
import io
from itertools import islice
from pathlib import PurePath
from typing import Any

import msgspec
from aiohttp import web
from markupsafe import Markup

from dandyroll_engine.detect import DetectionError
from dandyroll_engine.detect.detector import DEFAULT_ALPHA
from dandyroll_gateway.attribution import remote
from dandyroll_gateway.attribution.catalogue import Uses
from dandyroll_gateway.attribution.display import chance_finds
from dandyroll_gateway.attribution.documents import File
from dandyroll_gateway.attribution.inputs import Input, Row, inputs_in
from dandyroll_gateway.attribution.page import as_section
from dandyroll_gateway.attribution.search import Examined, unexamined
from dandyroll_gateway.console.pages import MAX_FILES, MAX_VISITOR_BYTES, Form, for_anyone, page, take_turn
from dandyroll_gateway.console.rendering import render
from dandyroll_gateway.console.sessions import for_auditors, session_ended, signed_in
from dandyroll_gateway.gateway import GATEWAY
from dandyroll_gateway.ledger.signing import PRIVATE_FILE
from dandyroll_gateway.routes.detect import ask_detector
from dandyroll_gateway.wire.errors import ApiError
from dandyroll_policies.config import Caller, Config

MAX_BYTES = remote.MAX_FILE_BODY_BYTES
MAX_TEXTS = 500
"""Each row of JSON Lines is one."""
_MOST_SHOWN = 200_000
"""Characters of a text. A small file can unpack to millions."""
_PASTED = "Pasted text"
_HINTS = ("prompt", "tenant", "model", "key", "since", "until", "temperature", "top_p", "alpha")

routes = web.RouteTableDef()


@routes.get("/console/check")
@for_auditors
async def check_form(request: web.Request, caller: Caller) -> web.StreamResponse:
    return await _check_page(request, Form(), caller)


@routes.post("/console/check")
@for_anyone
async def check(request: web.Request) -> web.StreamResponse:
    caller, sections, summary = None, [], ""
    with (form := Form()).catching(request):
        if not (caller := await signed_in(request)):
            raise session_ended()
        async with form.received(request, caller, MAX_BYTES):
            if not (uploads := [*_pasted(form), *form.files.get("files", ())]):
                raise ApiError(400, "invalid_detection", "this is empty, and no file was chosen.", param="text")
            hints, inputs = _hints(form), await asyncio.to_thread(_inputs, uploads)
            results = [await ask_detector(request, caller, _section, found, hints) for found in inputs]
        verdicts, sections = [verdict for verdict, _ in results if verdict], [html for _, html in results]
        if verdicts[1:]:
            summary = chance_finds(len(verdicts), verdicts.count("watermarked"), hints.alpha or DEFAULT_ALPHA)
    return await _check_page(request, form, caller, sections=sections, summary=summary)


async def _check_page(request: web.Request, form: Form, caller: Caller | None, **results: Any) -> web.Response:
    limits = {"longest": MAX_BYTES // 10, "megabytes": MAX_BYTES // 10**6, "max_files": MAX_FILES}
    tenants = list(caller.tenants) if caller else []
    return await page(request, "Check a text", "check.html", form, tenants=tenants, **limits, **results)


def _inputs(uploads: list[File]) -> list[Input]:
    each = (found for name, content in uploads for found in inputs_in(name, io.BytesIO(content)))
    if len(inputs := list(islice(each, MAX_TEXTS + 1))) > MAX_TEXTS:
        raise ApiError(413, "too_many_texts", f"That is too many texts at once. The limit is {MAX_TEXTS}.")
    if not inputs:
        raise ApiError(400, "invalid_detection", "That file has no rows.")
    return inputs


def _hints(sent: Form) -> remote.Body:
    given = {name: sent.text(name) if name == "prompt" else sent.text(name).strip() for name in _HINTS}
    try:
        return msgspec.convert({name: text for name, text in given.items() if text}, remote.Body, strict=False)
    except msgspec.ValidationError as error:
        name = str(error).rpartition("$.")[2].rstrip("`")
        raise ApiError(400, "invalid_value", "expected a number in its range.", param=name) from None


@routes.get("/check/{tenant}")
@routes.post("/check/{tenant}")
@for_anyone
async def public(request: web.Request) -> web.StreamResponse:
    gateway, name, verdict = request.app[GATEWAY], request.match_info["tenant"].lower(), None
    if not ((tenant := gateway.config.tenants.get(name)) and tenant.public_detections_per_minute):
        raise web.HTTPNotFound
    visitor = Caller("", {name: tenant}, may_generate=False, may_audit=False)
    with (form := Form()).catching(request):
        if request.method == "POST":
            async with form.received(request, visitor, MAX_VISITOR_BYTES):
                if not (uploads := _pasted(form)):
                    raise ApiError(400, "invalid_detection", "this is empty.", param="text")
                await take_turn(request, f"{name}:public", tenant.public_detections_per_minute)
                if not (verdict := await ask_detector(request, visitor, _verdict, _inputs(uploads)[0])):
                    raise ApiError(503, "not_examined", "This text could not be examined. Try again later.")
    values = {"tenant": name, "longest": MAX_VISITOR_BYTES // 4, "odds": round(1 / DEFAULT_ALPHA)}
    return await page(request, "Check a text", "public.html", form, verdict=verdict, **values)


def _pasted(sent: Form) -> list[File]:
    """As the clipboard's HTML if the page kept that, since it still has the lists and bold type."""
    if not (text := sent.text("text")).strip():
        return []
    if html := sent.text("html"):
        return [File(f"{_PASTED}.html", html.encode("utf-8-sig"))]  # the BOM outranks any charset that it declares
    return [File(f"{_PASTED}.txt", text.encode())]


def _section(config: Config, uses: Uses, redis_url: str, found: Input, hints: remote.Body) -> tuple[str | None, Markup]:
    """The verdict, and the result as HTML."""
    hints.sign = (config.folder / "keys" / PRIVATE_FILE).exists()
    answer, text = _examine(config, uses, redis_url, True, found, hints)
    name, stem, links = found.source, PurePath(found.source).stem, []
    if "signed" in answer:
        row = f"-{name.rpartition(':')[2]}" if isinstance(found.content, Row) else ""
        links.append(("Download the signed result", f"{stem}{row}.signed.json", msgspec.json.encode(answer)))
        if stem == _PASTED and isinstance(found.content, bytes):
            links.append(("Download the text that it is signed for", name, found.content))
    more = render("saving.html", links=[(words, name, base64.b64encode(data).decode()) for words, name, data in links])
    source = _PASTED if stem == _PASTED else name
    return answer["verdict"], as_section({"source": source} | answer, text, more=more, most_shown=_MOST_SHOWN)


def _verdict(config: Config, uses: Uses, redis_url: str, found: Input) -> str | None:
    verdict: str | None = _examine(config, uses, redis_url, False, found, remote.Body())[0]["verdict"]
    return verdict


def _examine(config: Config, uses: Uses, redis_url: str, auditor: bool, found: Input, hints: remote.Body) -> Examined:
    """A row's own hints override the form's."""
    try:
        question, file = found.opened()
        own = {name: value for name, value in msgspec.structs.asdict(question).items() if value is not None}
        body = msgspec.structs.replace(hints, **own)
        body.file_name, body.file = file or (None, None)
        return remote.answer(config, uses, redis_url, auditor, body)
    except (ApiError, DetectionError) as error:
        return unexamined(error)
