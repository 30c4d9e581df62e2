"""Check texts: in full for an auditor, and for the verdict alone on a tenant's public page."""

import base64
import csv
import io
import re
from collections import Counter
from collections.abc import Iterator
from typing import Any, NamedTuple

import msgspec
from aiohttp import web
from markupsafe import Markup

from dandyroll_engine.detect import DetectionError
from dandyroll_engine.detect.verdict import DEFAULT_ALPHA
from dandyroll_gateway.attribution import service
from dandyroll_gateway.attribution.groups import Position, gather, group_of, members_of
from dandyroll_gateway.attribution.render import as_section
from dandyroll_gateway.attribution.result import Answer, Failure, as_json
from dandyroll_gateway.attribution.search import TextGroup
from dandyroll_gateway.attribution.service import Asker, DetectionBody
from dandyroll_gateway.attribution.wording import chance_finds, explain, parse_rate
from dandyroll_gateway.audit.render import inert
from dandyroll_gateway.audit.words import listed
from dandyroll_gateway.console.pages import MAX_FILES, Form, for_anyone, page, take_turn
from dandyroll_gateway.console.rendering import render
from dandyroll_gateway.console.sessions import for_auditors, session_ended, signed_in
from dandyroll_gateway.documents.files import FORMATS, File
from dandyroll_gateway.documents.rows import Row, rows_in
from dandyroll_gateway.routes.detect import ask_detector, log_detection, visitor
from dandyroll_gateway.wire.errors import ApiError
from dandyroll_policies.config import Caller

MAX_BYTES, MAX_RESULTS, MAX_GROUPED_ROWS = service.MAX_FILE_BODY_BYTES, 500, 20_000
_MAX_UNPACKED_BYTES = 5 * MAX_BYTES
_MOST_SHOWN, _MOST_SHOWN_IN_ALL = 200_000, 2_000_000
"""Characters of one text, and of all texts on a page. A small file can unpack to millions."""
_PASTED = "Pasted text"
_NUMBERS = {"temperature": "from 0 to 2", "top_p": "above 0 and at most 1"}
_TABLE_ORDER = (None, "watermarked", "uncertain", "not_watermarked")
"""What could not be examined comes first, so that nobody takes it for cleared."""

routes = web.RouteTableDef()


class _Job(NamedTuple):
    """What an auditor's form asks for."""

    pasted: File | None
    files: list[File]
    hints: DetectionBody
    text_field: str | None
    group_by: str | None


@routes.get("/console/check")
@for_auditors
async def check_form(request: web.Request, caller: Caller) -> web.StreamResponse:
    return await _check_page(request, Form(), caller, Markup())


@routes.post("/console/check")
@for_anyone
async def check(request: web.Request) -> web.StreamResponse:
    caller, results = None, Markup()
    with (form := Form()).catching(request):
        if not (caller := await signed_in(request)):
            raise session_ended()
        async with form.received(request, caller, MAX_BYTES):
            text_field, group_by = (form.text(name).strip() or None for name in ("text_field", "group_by"))
            job = _Job(_pasted(form), form.files.get("files", []), _hints(form), text_field, group_by)
            if not (job.pasted or job.files):
                raise service.invalid("this is empty, and no file was chosen.", "text")
            results, verdicts = await ask_detector(request, caller, _results, job)
        for verdict in verdicts:
            log_detection(request, caller, verdict)
    return await _check_page(request, form, caller, results)


async def _check_page(request: web.Request, form: Form, caller: Caller | None, results: Markup) -> web.Response:
    values: dict[str, Any] = {"tenants": list(caller.tenants) if caller else [], "formats": FORMATS}
    values |= {"max_bytes": MAX_BYTES, "max_files": MAX_FILES}
    return await page(request, "Check a text", "check.html", form, results=results, **values)


@routes.get("/check/{tenant}")
@routes.post("/check/{tenant}")
@for_anyone
async def public(request: web.Request) -> web.StreamResponse:
    tenant, answer = request.match_info["tenant"].lower(), None
    caller = visitor(request, tenant)
    with (form := Form()).catching(request):
        if request.method == "POST":
            async with form.received(request, caller, service.MAX_PUBLIC_BYTES):
                if not (pasted := _pasted(form)):
                    raise service.invalid("this is empty.", "text")
                await take_turn(request, caller.name, caller.tenant.public_detections_per_minute)
                body = DetectionBody(file=pasted.data, file_name=pasted.name)
                answer = await ask_detector(request, caller, service.answer, body)
            log_detection(request, caller, answer.verdict)
    values: dict[str, Any] = {"tenant": tenant, "max_bytes": service.MAX_PUBLIC_BYTES, "answer": answer}
    if answer:
        values |= {"explanation": explain(answer), "saving": _saving(answer, _PASTED, pasted)}
    return await page(request, "Check a text", "public.html", form, **values)


def _pasted(form: Form) -> File | None:
    """Return the pasted text, as the clipboard's HTML if the page kept that, which still has lists and bold type."""
    if not (text := form.text("text")).strip():
        return None
    if html := form.text("html"):
        return File(f"{_PASTED}.html", html.encode("utf-8-sig"))  # the BOM outranks any charset that it declares
    return File(f"{_PASTED}.txt", text.encode())


def _hints(form: Form) -> DetectionBody:
    """Read the form's hints as the body of a request, or refuse one of its fields."""
    given: dict[str, Any] = {name: form.text(name).strip() for name in ("tenant", "model", "key", "since", "until")}
    given |= {name: form.text(name).strip().replace(",", ".") for name in _NUMBERS} | {"prompt": form.text("prompt")}
    try:
        given["alpha"] = form.text("alpha").strip() and parse_rate(form.text("alpha"))
        return msgspec.convert({name: value for name, value in given.items() if value}, DetectionBody, strict=False)
    except DetectionError:
        message = "expected a rate of at most 1 in 20, such as 1 in 1000 or 0.1%. A higher one would accuse too many."
        raise ApiError(400, "invalid_value", message, param="alpha") from None
    except msgspec.ValidationError as error:
        name = str(error).rpartition("$.")[2].rstrip("`")
        raise ApiError(400, "invalid_value", f"expected a number {_NUMBERS[name]}.", param=name) from None


def _results(asker: Asker, job: _Job) -> tuple[Markup, list[str | None]]:
    """Examine the job's texts in a worker process. Return the results as HTML, and their verdicts."""
    items = _groups(job, job.group_by) if job.group_by else list(_rows(job, MAX_RESULTS))
    with service.searching(asker, msgspec.structs.replace(job.hints, sign=asker.can_sign)) as search:
        examined = [search.examine_item(item) for item in items]
    answers, sections, names = [answer for answer, _ in examined], [], Counter[str]()
    most_shown = min(_MOST_SHOWN, _MOST_SHOWN_IN_ALL // len(answers))
    for number, (answer, text) in enumerate(examined, start=1):
        names[name := re.sub(r"[^\w .-]+", "-", answer.source or "result")[-100:]] += 1
        pasted = job.pasted if answer.source == _PASTED else None
        saving = _saving(answer, f"{name} ({names[name]})" if names[name] > 1 else name, pasted)
        sections.append(as_section(answer, text, number, more=saving, most_shown=most_shown))
    html = render("check_results.html", sections=sections, **_overview(answers, job))
    return html, [answer.verdict for answer in answers]


def _rows(job: _Job, most: int) -> Iterator[Row]:
    """Yield the pasted text and the rows of each file, and refuse more than `most`."""
    count, size = 0, 0
    if job.pasted:
        yield Row(source=_PASTED, file=job.pasted)
    for name, data in job.files:
        before = count
        for row in rows_in(name, io.BytesIO(data), text_field=job.text_field):
            count, size = count + 1, size + len(row.file.data if row.file else row.text or "")
            if count + bool(job.pasted) > most or size > _MAX_UNPACKED_BYTES:
                limit = f"The limit is {most:,} texts and {_MAX_UNPACKED_BYTES // 10**6} MB unpacked."
                raise ApiError(413, "too_many_texts", f"that is too much at once. {limit}", param="files")
            yield row
        if count == before:
            yield Row(source=name, error="it has no rows")


def _groups(job: _Job, column: str) -> list[Row | TextGroup]:
    """Return the rows that have no value in this column, and then a group for each value."""
    rows = list(_rows(job, MAX_GROUPED_ROWS))
    groups = Counter(group_of(row, column) for row in rows)
    if groups[""] == len(rows) and not all(row.error for row in rows):
        known = listed(list(dict.fromkeys(name for row in rows[:100] for name in row.fields)) or ["none"], 30)
        raise ApiError(400, "invalid_value", f"no row has a value there. The columns are: {known}.", param="group_by")
    if groups.pop("", 0) + len(groups) > MAX_RESULTS:
        message = f"that gives over {MAX_RESULTS} results. `dandyroll detect --group-by` takes any number."
        raise ApiError(413, "too_many_texts", message, param="group_by")
    members = members_of(((Position(), row) for row in rows), column)
    return [item for _, item in gather(sorted(members, key=lambda member: member[0]))]


def _overview(answers: list[Answer], job: _Job) -> dict[str, Any]:
    """Return what the table of several results needs, with the files to save it as."""
    verdicts, alpha = [answer.verdict for answer in answers if answer.verdict], job.hints.alpha or DEFAULT_ALPHA
    ranked = [(number, answer, explain(answer)) for number, answer in enumerate(answers, start=1)]
    ranked.sort(key=lambda item: _TABLE_ORDER.index(item[1].verdict))
    cells = ([inert(answer.source or ""), words.label, inert(words.headline)] for _, answer, words in ranked)
    csv.writer(sheet := io.StringIO()).writerows([["source", "verdict", "meaning"], *cells])
    links = [("The table, as a spreadsheet (CSV)", "results.csv", sheet.getvalue().encode("utf-8-sig", "replace"))]
    if signed := [as_json(answer) for answer in answers if not isinstance(answer, Failure) and answer.signed]:
        links.append(("All signed results, in one file", "results.signed.jsonl", b"\n".join(signed)))
    return {
        "listed": ranked,
        "group_by": job.group_by,
        "unexamined": len(answers) - len(verdicts),
        "chance": chance_finds(
            len(verdicts), verdicts.count("watermarked"), alpha, "groups" if job.group_by else "texts"
        ),
        "saving": _links(links),
    }


def _saving(answer: Answer, name: str, pasted: File | None) -> Markup:
    """Return links that save a signed result and, if its text was pasted, the very bytes that it is signed for."""
    if isinstance(answer, Failure) or not answer.signed:
        return Markup()
    links = [("Download the signed result", f"{name}.signed.json", as_json(answer))]
    if pasted:
        links.append(("Download the text that it is signed for", *pasted))
    return _links(links)


def _links(files: list[tuple[str, str, bytes]]) -> Markup:
    """Return download links that hold their files, so that the gateway keeps nothing."""
    link = Markup('<a download="{}" href="data:application/octet-stream;base64,{}">{}</a>')
    each = (link.format(name, base64.b64encode(data).decode(), words) for words, name, data in files)
    return Markup('<p class="links">{}</p>').format(Markup().join(each))
