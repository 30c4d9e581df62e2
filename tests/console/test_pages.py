"""The console over plain HTTP, which is also how a browser without scripts meets it."""

import base64
import codecs
import csv
import io
import math
import re
import shutil
import subprocess
import time
from datetime import UTC, datetime
from email.message import EmailMessage
from pydoc_data.topics import topics

import httpx
import pytest
import redis
from bs4 import BeautifulSoup

from dandyroll_gateway.audit import listing
from dandyroll_gateway.audit.query import Paging
from dandyroll_gateway.audit.service import Source, records
from dandyroll_gateway.console.rendering import report_html
from dandyroll_gateway.console.verifying import VISITORS_PER_MINUTE
from dandyroll_gateway.ledger.records.record import field_of, minute_of
from dandyroll_gateway.ledger.records.selection import Selection
from dandyroll_gateway.ledger.storage import store
from dandyroll_harness.gateway import auditor_token
from dandyroll_harness.processes import dandyroll, wait_until
from dandyroll_harness.tools import unavailable
from dandyroll_harness.traffic import DAY, deliver, keep_up, mixed_entries, sealing_folder
from dandyroll_policies.config import load_config
from tests.console.conftest import HOSTILE, HUMAN

ESSAY = " ".join(topics["objects"].split()[5:505])


class Visitor(httpx.Client):
    """A browser without scripts. Its methods return the page, with the reply in `.reply`."""

    def __init__(self, site):
        super().__init__(base_url=site.url, headers={"accept": "text/html"}, follow_redirects=True, timeout=300)

    def open(self, path):
        return self._page(self.get(path))

    def submit(self, path, uploads=(), **fields):
        """`uploads` are pairs of a file's name and its content."""
        parts = [(name, (None, value)) for name, value in ({"text": ""} | fields).items()]
        return self._page(self.post(path, files=parts + [("files", upload) for upload in uploads]))

    def _page(self, reply):
        assert reply.headers["content-type"].startswith("text/html"), reply.text
        page = BeautifulSoup(reply.text, "html.parser")
        page.reply = reply
        return page


@pytest.fixture
def visitor(site):
    with Visitor(site) as visitor:
        yield visitor


@pytest.fixture
def auditor(site):
    with Visitor(site) as auditor:
        auditor.submit("/console/sign-in", token=auditor_token("acme"), next="/console/check")
        yield auditor


@pytest.fixture(scope="module")
def signed(site):
    """The signed result for the story, as the page offers it."""
    with Visitor(site) as auditor:
        auditor.submit("/console/sign-in", token=auditor_token("acme"), next="/console/check")
        return next(iter(offered(auditor.submit("/console/check", [("story.txt", site.story)])).values()))


def text(page, selector="main"):
    return " ".join(page.select_one(selector).get_text().split())


def link(page, words):
    return page.find("a", string=re.compile(words))["href"]


def offered(page):
    return {each["download"]: base64.b64decode(each["href"].partition(",")[2]) for each in page.select("a[download]")}


def typed(page):
    return page.select_one("#text").string.removeprefix("\n")


def test_verify_needs_no_sign_in_and_names_each_file(site, visitor, signed):
    path = link(visitor.open("/"), "verify a result")
    page = visitor.submit(path, [("story.txt", site.story), ("result.json", signed)])
    assert text(page, "#verdict").startswith("Genuine")
    assert [text(row, "td") for row in page.select("tbody tr")] == ["story.txt", "result.json"]
    assert "result.json" in text(page, ".result h2") and "story.txt" in text(page, ".result h2")
    assert "You gave no text" in text(visitor.submit(path, [("result.json", signed)]), "#verdict")


@pytest.mark.parametrize("extra", ["a changed text", "a second text", "a key"])
def test_verify_calls_nothing_genuine_beside_a_file_that_it_cannot_account_for(site, visitor, signed, extra):
    others = {
        "a changed text": [("other.txt", site.story + "!")],
        "a second text": [("story.txt", site.story), ("other.txt", HUMAN)],
        "a key": [("other.txt", (site.folder / "keys/signing.pub").read_bytes())],
    }[extra]
    page = visitor.submit("/console/verify", [("result.json", signed), *others])
    assert text(page, "#verdict").startswith("This could not be verified") and "other.txt" in text(page, "#verdict")
    assert "Genuine" not in text(page) and "carries" not in text(page)


@pytest.mark.parametrize("added", ['"source": "contract.docx"', '"verdict": "not_watermarked"', '"note": "Guilty"'])
def test_verify_refuses_a_result_with_an_added_or_doubled_field(visitor, signed, added):
    page = visitor.submit("/console/verify", [("result.json", b"{%s,%s" % (added.encode(), signed[1:]))])
    assert "could not be verified" in text(page, "#verdict") and "was changed" in text(page, "#verdict")


def test_verify_says_when_a_text_differs_only_in_its_line_ends(site, visitor, signed):
    page = visitor.submit("/console/verify", [("result.json", signed), ("story.txt", site.story + "\r\n")])
    assert "could not be verified" in text(page, "#verdict") and "only in its line ends" in text(page, "#verdict")


def test_a_partly_marked_text_gets_the_same_share_from_check_and_verify_and_a_link_to_its_highlight(
    site, auditor, model
):
    mixed = f"{model.text(900, seed=1)}\n\n{site.story}\n\n{model.text(200, seed=2)}"
    page = auditor.submit("/console/check", [("essay.txt", mixed)])
    extent, _, _ = text(page, ".verdict").partition(" of this text carries acme's watermark")
    shares = list(map(int, re.findall(r"(\d+)%", extent)))
    assert min(shares) - 5 <= 100 * len(site.story) / len(mixed) <= max(shares) + 5 < 35
    assert page.select_one(link(page, "Go to the highlight")).find_next_sibling().name == "mark"
    verified = auditor.submit("/console/verify", [*offered(page).items(), ("essay.txt", mixed)])
    assert text(verified, ".result .verdict") == text(page, ".verdict")


@pytest.mark.parametrize("rate", ["0.7", "70%", "1", "0", "soon"])
def test_a_meaningless_false_alarm_rate_is_refused(auditor, rate):
    page = auditor.submit("/console/check", text=HUMAN, alpha=rate)
    assert text(page, "#alpha + #error").startswith("False-alarm rate: ") and not page.select(".verdict")


@pytest.mark.parametrize("rate", ["1%", "0,01", "1 in 100"])
def test_a_verdict_says_that_the_false_alarm_rate_was_changed(site, auditor, rate):
    verdict = text(auditor.submit("/console/check", text=site.story, alpha=rate, temperature="0,7"), ".verdict")
    assert "at most 1 time in 100. That rate was changed" in verdict


def test_a_verdict_of_no_mark_speaks_of_no_score_and_asks_for_what_would_help(auditor):
    cleared = text(auditor.submit("/console/check", text=ESSAY), ".verdict")
    assert "was not found" in cleared and "this high" not in cleared
    assert all(2 * int(words) <= len(ESSAY.split()) for words in re.findall(r"(\d+) words", cleared))
    assert "more text" in text(auditor.submit("/console/check", text="See you at noon."), ".verdict")
    no_key = text(auditor.submit("/console/check", text=ESSAY, model="another"), ".verdict")
    assert "cannot be told" in no_key and "without narrowing" in no_key and "more text" not in no_key


def test_several_files_get_a_table_with_the_unread_first_and_a_file_name_each(site, auditor):
    (mail := EmailMessage())["From"], mail["Subject"] = "ann@example.com", "Scan"
    mail.set_content(HUMAN)
    mail.add_attachment(b"\0\1\2" * 999, "application", "octet-stream", filename="contract.bin")
    uploads = [
        ("story.txt", site.story),
        ("story.txt", HUMAN),
        ("=mail.eml", bytes(mail)),
        ("picture.png", b"\x89PNG\r\n\x1a\n" + bytes(40)),
    ]
    page = auditor.submit("/console/check", uploads)
    rows = table(page)
    assert rows[:2] == [["picture.png", "Not examined"], ["story.txt", "Watermark found"]] and len(rows) == 4
    assert "contract.bin" in text(page, page.select("tbody a")[3]["href"])
    files = offered(page)
    assert len(files) == len(page.select("a[download]")) == 5
    sheet = list(csv.reader(io.StringIO(files["results.csv"].decode("utf-8-sig"))))
    assert [row[1] for row in sheet[1:]] == [row[1] for row in rows] and not sheet[4][0].startswith("=")
    assert "3 results with a good signature" in text(
        auditor.submit("/console/verify", [("a", files["results.signed.jsonl"])])
    )


@pytest.fixture(scope="module")
def reviews(site):
    """Pairs of an account and a short text. Only the bot's are marked."""
    own = ESSAY.split(". ")
    return [("bot", " ".join(site.marked(20, seed=seed).split())) for seed in range(12)] + [
        ("Zoë", each) for each in own
    ]


def as_csv(reviews):
    csv.writer(sheet := io.StringIO()).writerows([("Account", "Review"), *reviews])
    return sheet.getvalue().encode("utf-8-sig")


def table(page):
    return [[" ".join(cell.get_text().split()) for cell in row.select("td")[:2]] for row in page.select("tbody tr")]


def test_a_spreadsheet_is_checked_by_account(auditor, reviews):
    uploads = [("reviews.csv", as_csv(reviews))]
    page = auditor.submit("/console/check", uploads, group_by="account", text_field="review")
    assert table(page)[0] == ["bot", "Watermark found"] and table(page)[1][0] == "Zoë" and "1 of 2 groups" in text(page)
    assert "does not show that any one of them is ours" in text(page, ".verdict.watermarked")
    page = auditor.submit("/console/check", uploads, group_by="author", text_field="review")
    assert "The columns are: Account and Review" in text(page, ".field:has(#group_by) #error")


def test_a_mailbox_is_checked_by_sender(auditor, reviews):
    def message(account, review):
        (mail := EmailMessage())["From"] = f"{account} <{'bot' if account == 'bot' else 'zoe'}@example.com>"
        mail.set_content(review)
        return b"From someone Mon Jan  4 10:00:00 2027\n" + bytes(mail) + b"\n"

    page = auditor.submit(
        "/console/check", [("inbox.mbox", b"".join(message(*row) for row in reviews))], group_by="from"
    )
    assert [(name, label == "Watermark found") for name, label in table(page)] == [
        ("bot@example.com", True),
        ("zoe@example.com", False),
    ]


@pytest.mark.slow
def test_files_saved_by_libreoffice_are_found(site, auditor, reviews, tmp_path):
    def saved(source, suffix, *options):
        command = [
            shutil.which("soffice") or unavailable("no LibreOffice"),
            f"-env:UserInstallation={tmp_path.as_uri()}",
        ]
        subprocess.run([*command, "--headless", *options, "--convert-to", suffix, source], cwd=tmp_path, check=True)
        path = (tmp_path / source).with_suffix(f".{suffix}")
        return path.name, path.read_bytes()

    (tmp_path / "story.txt").write_text(site.story, "utf-8-sig")
    (tmp_path / "reviews.csv").write_bytes(as_csv(reviews))
    page = auditor.submit("/console/check", [saved("story.txt", suffix) for suffix in ("odt", "docx")])
    assert table(page) == [["story.odt", "Watermark found"], ["story.docx", "Watermark found"]]
    sheet = saved("reviews.csv", "xlsx", "--infilter=CSV:44,34,76")  # commas, quotes, UTF-8
    page = auditor.submit("/console/check", [sheet], group_by="Account", text_field="Review")
    assert [name for name, label in table(page) if label == "Watermark found"] == ["bot"]


def test_a_refused_form_comes_back_filled_in_with_the_error_beside_its_field(auditor):
    pasted = f"\n{HUMAN}\n\n  Bye"
    page = auditor.submit("/console/check", [("a.txt", "Hi")], text=pasted, prompt=HOSTILE, top_p="7")
    assert page.reply.status_code == 400 and typed(page) == pasted and HOSTILE in page.select_one("#prompt").string
    assert text(page, "#top_p + #error").startswith("Top p: ") and page.select_one("details[open] #top_p[value='7']")
    assert "Choose these again: a.txt" in text(page)

    page = auditor.submit("/console/check", [("a.txt", "a")] * 51, text=pasted)
    assert page.reply.status_code == 413 and typed(page) == pasted

    auditor.post("/console/sign-out")
    page = auditor.submit("/console/check", text=pasted)
    assert page.reply.status_code == 401 and typed(page) == pasted and "session has ended" in text(page, "#error")


def test_the_public_limit_counts_only_real_checks_and_keeps_the_text(visitor):
    assert {visitor.submit("/check/initech", text=" ").reply.status_code for _ in range(10)} == {400}
    assert visitor.submit("/check/initech", text=HUMAN).reply.status_code == 200
    page = wait_until(lambda: (page := visitor.submit("/check/initech", text=HUMAN)).reply.status_code == 429 and page)
    assert typed(page) == HUMAN and "busy" in text(page, "#error")


@pytest.mark.parametrize("name", ["report.html", "report.csv", "requests.csv", "bundle.zip"])
def test_a_download_is_named_by_its_filter_and_dates_or_is_an_error(auditor, visitor, name):
    path = f"/console/download/{name}?workload=story&since=2020-01-03"
    (kind, suffix), today = name.split("."), datetime.now(UTC).date()
    expected = f"dandyroll-{kind}{'_story' * (kind != 'bundle')}_2020-01-03_to_{today}.{suffix}"
    assert auditor.get(path).headers["content-disposition"] == f'attachment; filename="{expected}"'
    assert auditor.get(path).content.startswith(codecs.BOM_UTF8) == (suffix == "csv")
    for reply, status in ((visitor.get(path), 401), (auditor.get(f"{path}&until=soon"), 400)):
        assert reply.status_code == status and "content-disposition" not in reply.headers


@pytest.mark.parametrize(
    ("path", "status", "heading"),
    [
        ("/console/", 200, "Sign in"),
        ("/console/sign-in", 200, "Sign in"),
        ("/console/sign-out", 200, "Sign in"),
        ("/console/verify/", 200, "Is this result"),
        ("/check/Acme", 200, "Did acme"),
        ("/check/nobody", 404, "That did not work"),
        ("/no/such/page", 404, "That did not work"),
        ("/console/download/passwords.txt", 404, "That did not work"),
    ],
)
def test_every_address_gives_a_browser_a_page_with_a_way_on(visitor, path, status, heading):
    page = visitor.open(path)
    assert page.reply.status_code == status and text(page, "h1").startswith(heading)
    assert page.select("main a, main form") and "default-src 'none'" in page.reply.headers["content-security-policy"]


def test_other_clients_still_get_errors_as_json(site, visitor):
    assert httpx.get(f"{site.url}/no/such/page").json()["error"]["code"] == "not_found"
    assert visitor.post("/v1/chat/completions").json()["error"]["code"] == "invalid_api_key"


def test_the_list_has_ids_a_total_and_pages_both_ways(site, auditor):
    first = auditor.open("/console/requests")
    second = auditor.open(link(first, "Older"))
    assert [text(page, "#total b") for page in (first, second)] == ["57 responses"] * 2
    assert len({row[0] for row in table(first) + table(second)}) == 57 and table(second)[-1][0] == site.story_id
    again = auditor.open(link(second, "Newer"))
    assert table(again) == table(first) and link(again, "Older") == link(first, "Older")
    assert not (first.select("[rel=prev]") or again.select("[rel=prev]") or second.select("[rel=next]"))
    assert first.select_one("#id").find_next("table")


@pytest.mark.slow
def test_a_total_that_needs_many_records_read_is_left_open_until_asked_for(redis_url, tmp_path, monkeypatch):
    monkeypatch.setattr(listing, "ALWAYS_CHECKED", 0)
    deliver(folder := sealing_folder(tmp_path / "config", redis_url), mixed_entries(400, DAY, until=time.time() - DAY))
    keep_up(folder)

    def total(most_read, limit=5, **filters):
        source = Source.of(load_config(folder), redis_url)
        return records(source, Selection(causes=("short",), **filters), Paging(limit), most_read).total

    weak = {"statuses": ("weak",)}
    assert total(50, **weak) is None and total(50) == total(math.inf) > total(math.inf, **weak) > 5
    assert total(50, limit=400, **weak) == total(math.inf, **weak)


def test_filters_offer_what_the_ledger_holds_in_any_case(auditor):
    page = auditor.open("/console/requests?workload=Titles%20&model=SCRIPTED&tenant=Acme")
    assert text(page, "#total b") == "55 responses"
    assert {each["value"] for each in page.select("#workload-offered option")} == {"story", "titles", HOSTILE}
    assert page.select_one("[type=date]")["max"] == table(page)[0][1][:10]


@pytest.mark.slow
def test_broken_seals_show_on_every_page_and_download_and_still_do_once_acknowledged(site, visitor):
    def shown():
        names = ("report.csv", "requests.csv", "bundle.zip")
        endings = {
            visitor.get(f"/console/download/{name}").headers["content-disposition"][:-5].split("_")[-1]
            for name in names
        }
        return *(text(visitor.open(path)) for path in ("/", "/console/requests")), *endings

    visitor.submit("/console/sign-in", token=auditor_token("initech"), next="/console/check")
    receipt = link(visitor.open("/console/requests"), "req_")
    wait_until(lambda: "Matches its seal" in text(visitor.open(receipt)), 120)
    field = field_of(receipt.rpartition("/")[2], 0)
    with redis.from_url(site.redis_url) as client:
        key = store.records_key("initech", minute_of(field))
        client.hset(key, field, client.hget(key, field).replace(b"memos", b"notes"))
    report, requests, ending = shown()
    assert "fails its seals" in report and "fails its seals" in requests and ending == "SEALS-BROKEN"
    assert "fail their seals" in text(visitor.open(receipt))

    dandyroll(
        "ledger", "acknowledge", "--config", site.folder, "--tenant", "initech", "--by", "Ann", "--reason", "A drill"
    )
    report, requests, ending = shown()
    assert all("Acknowledged by Ann" in page and "A drill" in page for page in (report, requests))
    assert ending == "ACKNOWLEDGED-LOSS"


def test_a_receipt_opens_with_whether_the_response_can_be_traced(site, auditor):
    def verdict(workload):
        return text(auditor.open(link(auditor.open(f"/console/requests?workload={workload}"), "req_")), ".verdict")

    assert verdict("story").startswith("This response can be traced.")
    assert verdict("titles").startswith("This response cannot be traced") and "served match" in verdict("titles")


@pytest.mark.parametrize("pasted", ['"{}"', "{}.", " chatcmpl-{} ", "x-request-id: {}", "(see {},)"])
def test_an_id_is_found_with_whatever_was_pasted_around_it(site, auditor, pasted):
    page = auditor.open(httpx.URL("/console/receipt", params={"id": pasted.format(site.story_id)}))
    assert text(page, ".id") == site.story_id


def test_a_broken_id_comes_back_in_its_box_and_is_not_called_expired(site, auditor):
    page = auditor.open(f"/console/receipt?id={site.story_id[:-3]}")
    assert page.select_one("#id")["value"] == site.story_id[:-3] and "not a whole id" in text(page, "#error")
    assert "expired" not in text(page)


def test_the_filter_follows_the_reader_and_can_be_cleared(auditor):
    page = auditor.open("/?workload=titles&since=7d")
    for name in ("^Requests$", "req_", "^Check a text$", "^Verify$", "^Report$", "For engineers"):
        page = auditor.open(link(page, name))
        assert dict(page.reply.url.params) == {"workload": "titles", "since": "7d"}, name
    assert not auditor.open(link(page, "Clear all")).reply.url.params
    assert link(auditor.open("/console/requests?workload=titles&cause=short"), "^Report$") == "/?workload=titles"


@pytest.mark.parametrize("typed", ["since=yesterday", "until=now", "since=3 Jan 2020", "since=3M", "alpha=0,001"])
def test_a_filter_takes_what_people_type(auditor, typed):
    assert text(auditor.open(f"/?{typed}"), "#scope").startswith("57 responses")


def test_a_mistake_in_a_filter_is_named_by_its_label(auditor):
    page = auditor.open("/console/requests?since=soon&workload=story")
    assert page.reply.status_code == 400 and text(page, ".field:has(#since) #error").startswith("From (UTC): ")
    assert [page.select_one(name)["value"] for name in ("#since", "#workload")] == ["soon", "story"]


def test_over_time_labels_more_than_its_ends_and_engineers_are_told_what_a_token_is(auditor, redis_url, tmp_path):
    deliver(folder := sealing_folder(tmp_path / "config", redis_url), mixed_entries(200, 20 * DAY))
    html = report_html(Source.of(load_config(folder), redis_url), Selection(), False, True, "/console/engineers")
    assert len({tick.string for tick in BeautifulSoup(html, "html.parser").select("#time .ticks text")}) > 2
    assert "three quarters of a word" in text(auditor.open("/console/engineers"))


def test_unmarked_traffic_opens_with_a_forecast(visitor):
    page = visitor.submit("/console/sign-in", token=auditor_token("hooli"))
    assert re.fullmatch(
        r"Forecast: about \S+% of responses could be traced to us, if they were marked.", text(page, ".answer")
    )


@pytest.mark.slow
def test_a_result_under_a_retired_key_gives_its_dates(site, visitor):
    def verdict():
        return text(visitor.submit("/console/check", text=site.marked(150, "globex-1")), ".verdict")

    visitor.submit("/console/sign-in", token=auditor_token("globex"), next="/console/check")
    assert "globex's watermark" in verdict() and "retired" not in verdict()
    dandyroll("keys", "rotate", "globex", "--config", site.folder)
    dandyroll("keys", "retire", "globex-1", "--config", site.folder)
    assert wait_until(lambda: re.search(r"The key is retired. It served from [\d-]+ until [\d-]+", verdict()), 120)


@pytest.mark.slow
def test_a_session_is_guarded_and_ends_when_it_should(site):
    def sign_in(token, then="/", **headers):
        return http.post("/console/sign-in", files={"token": (None, token), "next": (None, then)}, headers=headers)

    def is_signed_in(reply):
        cookie = reply.headers["set-cookie"].partition(";")[0]
        return "Sign out" in httpx.get(f"{site.url}/console/check", headers={"cookie": cookie}, timeout=60).text

    token = dandyroll("token", "--tenant", "acme", "--name", "eve", "--auditor", "--config", site.folder).stdout.strip()
    with httpx.Client(base_url=site.url, timeout=60) as http:
        first = wait_until(lambda: (reply := sign_in(token, "//elsewhere.example")).status_code == 303 and reply)
        assert first.headers["location"] == "/"
        assert "HttpOnly" in first.headers["set-cookie"] and token not in first.headers["set-cookie"]
        assert "default-src 'none'" in first.headers["content-security-policy"]
        assert http.get("/v1/audit").status_code == 401
        for headers in ({"origin": "https://elsewhere.example"}, {"sec-fetch-site": "same-site"}):
            assert http.post("/console/sign-out", headers=headers).status_code == 403
        assert http.post("/console/check", content=b"x").status_code == 400
        assert http.post("/console/check", files=[("files", ("a.txt", b"a"))] * 80).status_code == 413
        assert is_signed_in(first)
        http.post("/console/sign-out")
        assert not is_signed_in(first)

        second = sign_in(token, **{"origin": "https://ai.example", "sec-fetch-site": "same-origin"})
        assert "Secure" in second.headers["set-cookie"] and is_signed_in(second)
        dandyroll("token", "revoke", "eve", "--config", site.folder)
        wait_until(lambda: not is_signed_in(second))


def test_with_redis_down_sign_out_signs_out_and_verify_still_works(site, auditor, signed):
    with site.redis_down():
        page = auditor.submit("/console/check", text=HUMAN)
        assert page.reply.status_code == 503 and typed(page) == HUMAN and "Sign out" in text(page, "header")
        assert "Genuine" in text(auditor.submit("/console/verify", [("result.json", signed)]))
        assert text(auditor.submit("/console/sign-out"), "h1") == "Sign in" and not auditor.cookies


def test_without_sign_in_verify_has_small_limits_of_size_and_rate(visitor, auditor):
    """This comes last, since it uses up the limit that all visitors share."""
    large = [("large.txt", b"a" * 1_100_000)]
    assert "The limit is 1 MB" in text(visitor.submit("/console/verify", large), "#error")
    tries = (visitor.submit("/console/verify", [("a.txt", "a")]).reply for _ in range(10 * VISITORS_PER_MINUTE))
    assert any(reply.status_code == 429 for reply in tries)
    assert auditor.submit("/console/verify", large).reply.status_code == 200
