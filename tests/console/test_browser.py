"""The console in Chromium, on a real gateway with a real Redis and a real issuer."""

import csv
import json
import re
import shutil

import pytest
import redis
import trustme

from dandyroll_gateway.ledger.signing import create_signing_key
from dandyroll_harness.browser import DESKTOP, PHONE, barriers, chromium
from dandyroll_harness.gateway import api_token, auditor_token, gateway
from dandyroll_harness.processes import dandyroll, free_port, running, wait_until
from dandyroll_harness.tools import unavailable
from tests.console.conftest import HOSTILE, HUMAN

pytestmark = pytest.mark.slow

FOUND = "carries acme's watermark"
NGINX = """daemon off; master_process off; pid nginx.pid; error_log stderr; events {}
http {
    log_format replicas $upstream_addr;
    access_log replicas.log replicas;
    client_body_temp_path .; proxy_temp_path .; fastcgi_temp_path .; uwsgi_temp_path .; scgi_temp_path .;
    upstream dandyroll { server %s; server %s; }
    server {
        listen 127.0.0.1:%d ssl;
        ssl_certificate server.pem;
        ssl_certificate_key server.pem;
        location / { proxy_pass http://dandyroll; }
    }
}"""
DROP = """files => {
    const dataTransfer = new DataTransfer();
    for (const [name, text] of Object.entries(files)) dataTransfer.items.add(new File([text], name));
    document.querySelector("h1").dispatchEvent(new DragEvent("drop", {dataTransfer, bubbles: true}));
}"""


@pytest.fixture(scope="module")
def browser():
    with chromium() as browser:
        yield browser


@pytest.fixture(scope="module")
def issuer(site):
    with site.issuer.running("one"):
        yield


@pytest.fixture
def page(site, browser):
    """Afterwards: no token was in an address, nothing came from elsewhere, and no script or policy complained."""
    addresses, complaints = [], []
    with browser.new_context(base_url=site.url, viewport=DESKTOP, ignore_https_errors=True) as context:
        context.set_default_timeout(120_000)
        context.route(
            re.compile(r"^https?://(?!127\.0\.0\.1|localhost:)"), lambda route: route.abort()
        )  # the issuer's web font
        page = context.new_page()
        page.on("request", lambda request: page.url.startswith(site.url) and addresses.append(request.url))
        page.on(
            "console", lambda message: "Content Security Policy" in message.text and complaints.append(message.text)
        )
        page.on("pageerror", lambda error: complaints.append(error))
        page.on("dialog", lambda dialog: (complaints.append(dialog.message), dialog.dismiss()))
        yield page
    assert complaints == []
    assert all(re.match("https?://127.0.0.1:", address) and "token-of" not in address for address in addresses)


def follow(page, action):
    with page.expect_navigation():
        action()


def press(page, name, role="button"):
    follow(page, page.get_by_role(role, name=name, exact=True).first.click)


def send(page, name="Check", action=None):
    """Submit a form that the script sends in the background, and wait for what comes back."""
    (action or page.get_by_role("button", name=name, exact=True).click)()
    page.locator("form[aria-busy]").wait_for(state="detached")


def sign_in(page, token=None, path="/"):
    page.goto(path)
    page.get_by_label("Auditor").fill(token or auditor_token("acme"))
    press(page, "Sign in")


def download(page, name, folder):
    with page.expect_download() as started:
        page.get_by_role("link", name=name).click()
    started.value.save_as(path := folder / started.value.suggested_filename)
    return path


def check(page, text):
    page.get_by_label("Paste the text").fill(text)
    send(page)
    return page.inner_text(".verdict")


def verify(page, *files, public_key=()):
    page.goto("/console/verify")
    page.set_input_files("#files", files)
    page.set_input_files("#public_key", public_key)
    send(page, "Verify")
    return page.inner_text("#verdict")


def test_each_figure_opens_its_requests_and_each_of_those_its_receipt(site, page):
    sign_in(page)
    assert page.inner_text(".answer") == "2% of responses can be traced to us."
    assert "In use" in page.inner_text("#backends") and "No seal that was checked is broken" in page.inner_text("main")
    assert HOSTILE in page.text_content("#groups")
    figures = page.locator("#outcomes .count a, #groups td[data-label=Responses] a, #integrity td a").all()
    counts = {figure.get_attribute("href"): int(figure.inner_text()) for figure in figures}
    assert len(counts) >= 6 and not any("tenant=" in address for address in counts)
    for address, count in counts.items():
        page.goto(address)
        rows = page.locator("tbody tr").count()
        if count > 50:
            press(page, "Older", "link")
            rows += page.locator("tbody tr").count()
        assert rows == count == int(page.inner_text("#total").split()[0]), address

    page.goto("/console/requests")
    page.get_by_label("Can it be traced?").select_option("temperature_zero")
    press(page, "Show")
    follow(page, page.locator("tbody a").click)
    assert "is not marked" in page.inner_text(".facts") and "temperature 0" in page.inner_text(".facts")


def test_an_auditor_sees_nothing_of_another_tenant(site, page, tmp_path):
    sign_in(page)
    for path in ("/", "/console/engineers", "/console/requests", "/console/check"):
        assert "globex" not in page.goto(path).text()
    assert page.goto("/?tenant=globex").status == 403
    assert page.goto(f"/console/requests/{site.other_id}").status == 404
    assert page.request.get("/console/download/requests.csv?tenant=globex").status == 403
    page.goto("/console/requests")
    with download(page, "CSV", tmp_path).open(encoding="utf-8-sig") as file:
        assert [row["tenant"] for row in csv.DictReader(file)] == ["acme"] * 57

    press(page, "Sign out")
    sign_in(page, auditor_token("globex"), "/console/check")
    assert check(page, site.story) and page.locator(".verdict.watermarked").count() == 0


def test_a_text_is_checked_and_its_signed_result_verified(site, page, tmp_path):
    sign_in(page, path="/console/check")
    assert FOUND in check(page, site.story)
    signed, original = download(page, "signed result", tmp_path), download(page, "the text that", tmp_path)
    dandyroll("verify", signed, "--public-key", site.folder / "keys/signing.pub", "--text", original)
    assert "Genuine" in verify(page, signed, original)
    assert barriers(page) == []

    original.write_text("Another text")
    assert "for another text" in verify(page, signed, original)
    signed.write_text(json.dumps(json.loads(signed.read_text()) | {"verdict": "not_watermarked"}))
    assert "could not be verified" in verify(page, signed)

    with redis.from_url(site.redis_url) as client:
        kept = b"".join(client.dump(name) or b"" for name in client.scan_iter()) + site.log.read_bytes()
    assert site.story[:20].encode() not in kept and auditor_token("acme").encode() not in kept


def test_dropped_files_each_get_a_result_and_stay_text(site, page):
    sign_in(page, path="/console/check")
    files = {"story.txt": site.story, f"{HOSTILE[:10]}.txt": HUMAN, "picture.gif": "GIF89a\1\0\1\0\0\0\0;"}
    page.evaluate(DROP, files)
    send(page)
    verdicts = page.locator(".verdict > :first-child").all_inner_texts()
    assert [FOUND in verdict for verdict in verdicts] == [True, False, False]
    assert "could not be examined" in verdicts[2] and "in 1 of 2 texts" in page.inner_text("main")
    assert page.locator(".result h2").all_inner_texts() == list(files)
    assert page.locator("blockquote").nth(1).text_content() == HUMAN
    assert page.locator("main img, main script").count() == 0
    assert barriers(page) == []


def test_each_row_of_json_lines_gets_a_result_under_its_own_hints(site, page, tmp_path):
    rows = [{"text": site.story}, {"text": HUMAN, "other": 1}, {"text": site.story, "tenant": "globex"}]
    (path := tmp_path / "rows.jsonl").write_text("\r\n".join([*map(json.dumps, rows), "", "{"]), "utf-8-sig")
    sign_in(page, path="/console/check")
    page.set_input_files("#files", path)
    send(page)
    assert page.locator(".result h2").all_inner_texts() == [f"rows.jsonl:{line}" for line in (1, 2, 3, 5)]
    ours, human, foreign, broken = page.locator(".verdict").all_inner_texts()
    assert FOUND in ours and FOUND not in human
    assert "no such tenant" in foreign and "expected a JSON object" in broken

    path.write_text('{"text": "Hi"}\n' * 501)
    press(page, "start afresh", "link")
    page.set_input_files("#files", path)
    send(page)
    assert "The limit is 500" in page.inner_text("main")


def test_a_paste_keeps_its_formatting_until_it_is_edited(site, page):
    page.set_content("<ul><li>One <b>böld</b> word</li><li>Two</li></ul>")
    page.keyboard.press("Control+A")
    page.keyboard.press("Control+C")
    sign_in(page, path="/console/check")
    page.get_by_label("Paste the text").press("Control+V")
    assert "<b>böld</b>" in page.input_value("[name=html]") and "kept" in page.inner_text("#kept")
    page.keyboard.type("!")
    assert page.input_value("[name=html]") == ""
    page.keyboard.press("Control+A")
    page.keyboard.press("Control+V")
    send(page)
    assert "One **böld** word" in page.inner_text("blockquote")


def test_the_report_and_a_bundle_can_be_taken_away_and_verified(site, page, tmp_path):
    sign_in(page, path="/?since=1h")
    assert json.loads(download(page, "As JSON", tmp_path).read_text())["total"]["responses"] == 57
    assert "For engineers" in download(page, "as a page", tmp_path).read_text()
    bundle, key = download(page, "A bundle", tmp_path), download(page, "the public key", tmp_path)
    dandyroll("verify", bundle, "--public-key", key)
    assert "Genuine" in verify(page, bundle)
    assert page.inner_text(".answer").startswith("2%")

    create_signing_key(tmp_path)
    assert "could not be verified" in verify(page, bundle, public_key=tmp_path / "signing.pub")


@pytest.mark.parametrize("viewport", [DESKTOP, PHONE], ids=["desktop", "phone"])
def test_no_page_has_a_barrier_or_runs_off_the_screen(site, page, viewport):
    def assert_sound():
        assert barriers(page) == [], page.url
        assert page.evaluate("document.documentElement.scrollWidth") <= viewport["width"], page.url

    page.set_viewport_size(viewport)
    sign_in(page, api_token("acme"))
    assert "needs an auditor" in page.get_by_role("alert").inner_text()
    assert_sound()
    sign_in(page, auditor_token("globex"))
    pages = "engineers", "requests", "requests?since=soon", f"requests/{site.other_id}", "requests/x", "check", "verify"
    for path in ("/", "/check/acme", *(f"/console/{name}" for name in pages)):
        page.goto(path)
        assert_sound()


def test_the_keyboard_alone_gets_from_signing_in_to_a_verdict(site, page):
    def tab_to(selector):
        for _ in range(40):
            page.keyboard.press("Tab")
            if page.evaluate("selector => document.activeElement.matches(selector)", selector):
                assert page.evaluate("getComputedStyle(document.activeElement).outlineStyle") != "none"
                return
        pytest.fail(f"{selector} cannot be reached")

    page.goto("/")
    tab_to("#token")
    page.keyboard.type(auditor_token("acme"))
    follow(page, lambda: page.keyboard.press("Enter"))
    for link in (".answer a", "tbody a", "main a[href^='/console/check']"):
        tab_to(link)
        follow(page, lambda: page.keyboard.press("Enter"))
    tab_to("#text")
    page.keyboard.insert_text(site.story)
    tab_to("main button")
    send(page, action=lambda: page.keyboard.press("Enter"))
    assert page.evaluate("document.activeElement.id") == "outcome"
    assert FOUND in page.inner_text(".verdict")


def test_long_work_shows_progress(site, page):
    held = []
    sign_in(page, path="/console/check")
    page.route("**/console/check", lambda route: held.append(route))
    page.get_by_role("button", name="Check").click()
    page.get_by_role("progressbar").wait_for()
    assert "Examining" in page.inner_text("#progress")
    held[0].abort()


def sign_in_at_the_issuer(page, person):
    page.fill("[name=login]", person)
    page.fill("[name=password]", "any")
    press(page, "Sign-in")
    if page.get_by_role("button", name="Continue").count():  # consent is asked once
        press(page, "Continue")


def test_company_sign_in_works_from_two_tabs_and_under_another_host_name(site, page, issuer):
    other = page.context.new_page()
    page.goto("/console/requests?workload=private")
    other.goto(f"{site.url.replace('127.0.0.1', 'localhost')}/console/check")
    for tab in (page, other):
        press(tab, "Sign in with your company account", "link")
    sign_in_at_the_issuer(page, "ann")
    assert page.url == f"{site.url}/console/requests?workload=private"
    assert "globex" in page.inner_text("tbody") and "Ann Lee" in page.inner_text("header")
    sign_in_at_the_issuer(other, "ann")
    assert other.url == f"{site.url}/console/check" and "Sign out" in other.inner_text("header")


def test_someone_whom_no_rule_admits_is_told_what_to_do_and_keeps_the_bookmark(site, page, issuer):
    page.goto("/console/requests?workload=story")
    press(page, "Sign in with your company account", "link")
    sign_in_at_the_issuer(page, "bob")
    assert "Your company account, bob, has no access to this console. Ask" in page.get_by_role("alert").inner_text()
    page.get_by_label("Auditor").fill(auditor_token("acme"))
    press(page, "Sign in")
    assert page.url == f"{site.url}/console/requests?workload=story"
    assert page.goto("/console/callback?code=made-up&state=made-up").status == 400


def test_the_public_page_gives_a_verdict_alone_and_its_verdicts_look_different(site, page):
    assert page.goto("/check/globex").status == page.goto("/check/nobody").status == 404
    page.goto("/check/acme")
    colour = "getComputedStyle(document.querySelector('.verdict')).backgroundColor"
    assert check(page, site.story).startswith("This text, or part of it, carries")
    assert not re.search(r"acme-1|p =|<mark", page.content())
    found = page.evaluate(colour)
    assert FOUND not in check(page, HUMAN)
    assert page.evaluate(colour) != found and page.input_value("#text") == HUMAN


def test_text_and_files_survive_a_mistake_a_failed_connection_an_ended_session_and_back(site, page, tmp_path):
    def assert_kept():
        assert page.input_value("#text") == HUMAN
        assert page.evaluate("[...files.files].map(file => file.name)") == ["first.txt", "second.txt"]

    sign_in(page, path="/console/check")
    page.get_by_label("Paste the text").fill(HUMAN)
    for name in ("first.txt", "second.txt"):
        (tmp_path / name).write_text(site.story)
        page.set_input_files("#files", tmp_path / name)
    page.evaluate(DROP, {"wrong.txt": "Hi"})
    page.get_by_role("button", name="Remove wrong.txt").click()
    page.get_by_text("If you know more").click()
    page.get_by_label("Temperature").fill("warm")
    send(page)
    assert page.inner_text("#temperature + #error").startswith("Temperature: ")
    assert page.evaluate("document.activeElement.value") == "warm" and barriers(page) == []
    assert_kept()

    page.get_by_label("Temperature").fill("")
    page.route("**/console/check", lambda route: route.abort(), times=1)
    send(page)
    assert "The connection failed" in page.inner_text("#error")
    assert_kept()

    press(page, "Requests", "link")
    page.go_back()
    page.get_by_role("button", name="Remove second.txt").wait_for()
    assert page.input_value("#temperature") == ""
    assert_kept()

    page.request.post("/console/sign-out")
    send(page)
    assert "session has ended" in page.inner_text("#error")
    assert_kept()
    with page.expect_popup() as opened:
        page.get_by_role("link", name="Sign in in a new tab").click()
    sign_in(opened.value)
    send(page)
    assert page.locator(".verdict.watermarked").count() == 2
    assert_kept()

    press(page, "start afresh", "link")
    assert page.input_value("#text") == "" and page.evaluate("files.files.length") == 0


def test_a_large_upload_is_refused_with_its_real_cause(site, page, tmp_path):
    """The refusal comes while the browser is still sending."""
    (tmp_path / "large.txt").write_bytes(bytes(21_000_000))
    sign_in(page, path="/console/check")
    page.set_input_files("#files", tmp_path / "large.txt")
    send(page)
    assert "The limit is 20 MB" in page.inner_text(".field:has(#files) #error")
    page.goto("/console/verify")
    page.set_input_files("#files", tmp_path / "large.txt")
    with redis.from_url(site.redis_url) as client:
        client.delete(*client.keys("dandyroll:session:*"))
    send(page, "Verify")
    assert "session has ended" in page.inner_text("#error") and "in a new tab" in page.inner_text("#error")


def test_a_download_after_the_session_has_ended_shows_the_sign_in_page_and_saves_nothing(site, page):
    sign_in(page, path="/?workload=story")
    page.request.post("/console/sign-out")
    page.on("download", lambda download: pytest.fail(download.suggested_filename))
    press(page, "The report, as a page", "link")
    assert "session has ended" in page.inner_text("#error")
    page.get_by_label("Auditor").fill(auditor_token("acme"))
    press(page, "Sign in")
    assert page.url == f"{site.url}/?workload=story"


def test_a_choice_replaces_the_causes_of_a_link_and_back_shows_the_filter_of_its_rows(site, page):
    sign_in(page, path="/console/requests?cause=temperature_zero&cause=off")
    assert page.locator("#cause :checked").inner_text() == "No: temperature 0 or No: off by policy"
    page.get_by_label("Can it be traced?").select_option("detectable")
    press(page, "Show")
    assert page.locator("td[data-label=Workload]").all_inner_texts() == ["story"]
    page.get_by_label("Workload").fill("titles")
    page.get_by_label("Calendar for since").fill("2020-01-03")
    press(page, "Show")
    assert "since=2020-01-03" in page.url
    page.go_back()
    assert page.input_value("#workload") == page.input_value("#since") == "" and "story" in page.inner_text("tbody")


def test_the_console_works_behind_nginx_with_tls_and_two_replicas(site, page, tmp_path):
    nginx, port = shutil.which("nginx") or unavailable("no nginx on PATH"), free_port()
    shutil.copytree(site.folder, tmp_path / "replica", ignore=shutil.ignore_patterns("state", "redis", "*.log"))
    trustme.CA().issue_cert("127.0.0.1").private_key_and_cert_chain_pem.write_to_path(tmp_path / "server.pem")
    with gateway(tmp_path / "replica") as second:
        replicas = [each.url.removeprefix("http://") for each in (site, second)]
        (tmp_path / "nginx.conf").write_text(NGINX % (*replicas, port))
        with running([nginx, "-p", tmp_path, "-c", "nginx.conf", "-e", "stderr"], tmp_path / "nginx.log"):
            wait_until((tmp_path / "nginx.pid").exists)
            sign_in(page, path=f"https://127.0.0.1:{port}/?workload=story")
            assert [cookie["secure"] for cookie in page.context.cookies()] == [True]
            assert "can be traced" in download(page, "as a page", tmp_path).read_text()
            press(page, "Check a text", "link")
            assert all(FOUND in check(page, site.story) for _ in replicas)
            page.evaluate(DROP, {"large.txt": "a" * 2_000_000})  # over nginx's own limit
            send(page)
            assert "too much at once" in page.inner_text("#error") and page.input_value("#text") == site.story
            press(page, "Sign out")
            assert page.url == f"https://127.0.0.1:{port}/" and page.context.cookies() == []
    assert set((tmp_path / "replicas.log").read_text().split()) >= set(replicas)
