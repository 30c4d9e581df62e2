"""The console in Chromium, on traffic from a real model, with a real Redis and a real issuer."""

import csv
import json
import re
from concurrent.futures import ThreadPoolExecutor
from types import SimpleNamespace

import httpx
import pytest
import redis

from dandyroll_gateway.ledger.signing import create_signing_key
from dandyroll_harness.browser import DESKTOP, PHONE, barriers, chromium
from dandyroll_harness.gateway import api_token, auditor_token, ensure_key, gateway, write_config
from dandyroll_harness.issuer import AUDIENCE, Issuer
from dandyroll_harness.local_engine import MODEL, local_engine
from dandyroll_harness.processes import dandyroll, free_port, redis_server, wait_until

pytestmark = pytest.mark.model

HOSTILE = '<img src=x onerror="alert(1)">'
HUMAN = f"Dear Ann, {HOSTILE} </textarea><script>alert(2)</script> see you at noon on Friday."
TENANTS = {
    "acme": {"watermark": {"key": "acme-1"}, "public_detections_per_minute": 2},
    "globex": {"watermark": {"key": "globex-1"}},
}


@pytest.fixture(scope="module")
def site(tmp_path_factory):
    folder, port = tmp_path_factory.mktemp("console"), free_port()
    url = f"http://127.0.0.1:{port}"
    issuer = Issuer(folder, {"ann": {"groups": ["legal"]}, "bob": {"groups": ["sales"]}}, f"{url}/console/callback")
    ensure_key(folder, "acme-1")
    create_signing_key(folder / "keys")
    (folder / "console.secret").write_text("secret")
    with redis_server(folder / "redis") as store, local_engine(folder / "keys") as engine, issuer.running("one"):
        rules = [{"when": {"groups": "legal"}, "role": "auditor", "tenants": "all"}]
        write_config(
            folder,
            [{"url": engine, "watermark": "plugin"}],
            TENANTS,
            redis=store.url,
            seals={"every": "1s"},
            oidc={"issuer": issuer.url, "audience": AUDIENCE, "rules": rules},
            console={"url": url, "client_id": "console", "client_secret_file": "console.secret"},
        )
        with gateway(folder, port=port) as running, chromium() as browser, ThreadPoolExecutor() as pool:

            def ask(tenant, workload, **fields):
                return running.client(tenant, timeout=600).chat.completions.with_raw_response.create(
                    model=MODEL,
                    messages=[{"role": "user", "content": "Write a story about a lighthouse keeper."}],
                    extra_headers={"x-dandyroll-workload": workload},
                    **{"temperature": 1, "seed": 1} | fields,
                )

            story, other, *_ = pool.map(
                lambda send: send(),
                [
                    lambda: ask("acme", "story", max_tokens=80, extra_body={"min_tokens": 80}),
                    lambda: ask("globex", "private", max_tokens=3),
                    lambda: ask("acme", HOSTILE, max_tokens=3, temperature=0),
                    lambda: ask("acme", "titles", max_tokens=1, n=55),
                ],
            )
            wait_until(lambda: len(running.records()) == 58, 120)
            yield SimpleNamespace(
                **vars(running),
                browser=browser,
                redis_url=store.url,
                story=story.parse().choices[0].message.content,
                other_id=other.headers["x-request-id"],
            )


@pytest.fixture
def page(site):
    """Afterwards: no token was in an address, nothing came from elsewhere, and no script or policy complained."""
    addresses, complaints = [], []
    with site.browser.new_context(base_url=site.url, viewport=DESKTOP) as context:
        context.set_default_timeout(300_000)
        context.route(re.compile(r"^https?://(?!127\.0\.0\.1)"), lambda route: route.abort())  # the issuer's web font
        page = context.new_page()
        page.on("request", lambda request: page.url.startswith(site.url) and addresses.append(request.url))
        page.on(
            "console", lambda message: "Content Security Policy" in message.text and complaints.append(message.text)
        )
        page.on("pageerror", lambda error: complaints.append(error))
        page.on("dialog", lambda dialog: (complaints.append(dialog.message), dialog.dismiss()))
        yield page
    assert complaints == []
    assert all(address.startswith("http://127.0.0.1:") and "token-of" not in address for address in addresses)


def follow(page, action):
    with page.expect_navigation():
        action()


def press(page, name, role="button"):
    follow(page, page.get_by_role(role, name=name, exact=True).first.click)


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
    press(page, "Check")
    return page.inner_text(".verdict")


def verify(page, **files):
    page.goto("/console/verify")
    for name, path in files.items():
        page.set_input_files(f"#{name}", path)
    press(page, "Verify")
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
            press(page, "The next page", "link")
            rows += page.locator("tbody tr").count()
        assert rows == count, address

    page.goto("/console/requests")
    page.get_by_label("Can it be traced?").select_option("temperature_zero")
    press(page, "Show")
    follow(page, page.locator("tbody a").click)
    assert "is not marked" in page.inner_text(".verdict") and "temperature 0" in page.inner_text(".verdict")


def test_an_auditor_sees_nothing_of_another_tenant(site, page, tmp_path):
    sign_in(page)
    for path in ("/", "/console/engineers", "/console/requests", "/console/check"):
        assert "globex" not in page.goto(path).text()
    assert page.goto("/?tenant=globex").status == 403
    assert page.goto(f"/console/requests/{site.other_id}").status == 404
    assert page.request.get("/console/download/requests.csv?tenant=globex").status == 403
    page.goto("/console/requests")
    with download(page, "CSV", tmp_path).open() as file:
        assert [row["tenant"] for row in csv.DictReader(file)] == ["acme"] * 57

    press(page, "Sign out")
    sign_in(page, auditor_token("globex"), "/console/check")
    assert "This text carries" not in check(page, site.story)


def test_a_text_is_checked_and_its_signed_result_verified(site, page, tmp_path):
    sign_in(page, path="/console/check")
    assert check(page, site.story).startswith("This text carries acme’s watermark.")  # noqa: RUF001
    signed, original = download(page, "signed result", tmp_path), download(page, "the text that", tmp_path)
    dandyroll("verify", signed, "--public-key", site.folder / "keys/signing.pub", "--text", original)
    assert "Genuine" in verify(page, signed=signed, original=original)
    assert barriers(page) == []

    original.write_text("Another text")
    assert "for another text" in verify(page, signed=signed, original=original)
    signed.write_text(json.dumps(json.loads(signed.read_text()) | {"verdict": "not_watermarked"}))
    assert "could not be verified" in verify(page, signed=signed)

    with redis.from_url(site.redis_url) as client:
        kept = b"".join(client.dump(name) or b"" for name in client.scan_iter()) + site.log.read_bytes()
    assert site.story[:20].encode() not in kept and auditor_token("acme").encode() not in kept


def test_dropped_files_each_get_a_result_and_stay_text(site, page):
    sign_in(page, path="/console/check")
    files = {"story.txt": site.story, f"{HOSTILE[:10]}.txt": HUMAN, "picture.png": "\0\1\2\0" * 9}
    drop = """files => {
        const dataTransfer = new DataTransfer();
        for (const [name, text] of Object.entries(files)) dataTransfer.items.add(new File([text], name));
        document.querySelector("h1").dispatchEvent(new DragEvent("drop", {dataTransfer, bubbles: true}));
    }"""
    page.evaluate(drop, files)
    press(page, "Check")
    verdicts = page.locator(".verdict > :first-child").all_inner_texts()
    assert ["This text carries" in verdict for verdict in verdicts] == [True, False, False]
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
    press(page, "Check")
    assert page.locator(".result h2").all_inner_texts() == [f"rows.jsonl:{line}" for line in (1, 2, 3, 5)]
    ours, human, foreign, broken = page.locator(".verdict").all_inner_texts()
    assert "This text carries" in ours and "This text carries" not in human
    assert "only its own tenant" in foreign and "expected a JSON object" in broken

    path.write_text('{"text": "Hi"}\n' * 501)
    page.goto("/console/check")
    page.set_input_files("#files", path)
    press(page, "Check")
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
    press(page, "Check")
    assert "One **böld** word" in page.inner_text("blockquote")


def test_the_report_and_a_bundle_can_be_taken_away_and_verified(site, page, tmp_path):
    sign_in(page, path="/?since=1h")
    assert json.loads(download(page, "As JSON", tmp_path).read_text())["total"]["responses"] == 57
    assert "For engineers" in download(page, "as a page", tmp_path).read_text()
    bundle, key = download(page, "A bundle", tmp_path), download(page, "the public key", tmp_path)
    dandyroll("verify", bundle, "--public-key", key)
    assert "Genuine" in verify(page, signed=bundle)
    assert page.inner_text(".answer").startswith("2%")

    create_signing_key(tmp_path)
    assert "could not be verified" in verify(page, signed=bundle, public_key=tmp_path / "signing.pub")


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
    for link in (".answer a", "tbody a", "main a[href='/console/check']"):
        tab_to(link)
        follow(page, lambda: page.keyboard.press("Enter"))
    tab_to("#text")
    page.keyboard.insert_text(site.story)
    tab_to("main button")
    follow(page, lambda: page.keyboard.press("Enter"))
    assert "This text carries" in page.inner_text(".verdict")


def test_long_work_shows_progress(site, page):
    sign_in(page, path="/console/check")
    page.evaluate("document.forms[1].addEventListener('submit', event => event.preventDefault())")  # it never ends
    page.get_by_role("button", name="Check").click()
    page.get_by_role("progressbar").wait_for()
    assert "Examining" in page.inner_text("#progress")


@pytest.mark.parametrize(("person", "admitted"), [("ann", True), ("bob", False)])
def test_the_issuer_signs_in_those_whom_a_rule_admits(site, page, person, admitted):
    page.goto("/console/requests?workload=private")
    press(page, "Sign in with your company account", "link")
    page.fill("[name=login]", person)
    page.fill("[name=password]", "any")
    press(page, "Sign-in")
    press(page, "Continue")
    if admitted:
        assert page.url == f"{site.url}/console/requests?workload=private"
        assert "globex" in page.inner_text("tbody") and "oidc:ann" in page.inner_text("header")
    else:
        assert "no tenant" in page.get_by_role("alert").inner_text()
        assert page.goto("/console/callback?code=made-up&state=made-up").status == 400


def test_the_public_page_gives_a_verdict_alone_and_only_so_often(site, page):
    assert page.goto("/check/globex").status == page.goto("/check/nobody").status == 404
    page.goto("/check/acme")
    assert check(page, site.story).startswith("This text carries")
    assert not re.search(r"acme-1|p =|<mark", page.content())
    assert not check(page, HUMAN).startswith("This text carries")
    wait_until(
        lambda: httpx.post(f"{site.url}/check/acme", files={"text": (None, "Hi")}, timeout=300).status_code == 429
    )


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
