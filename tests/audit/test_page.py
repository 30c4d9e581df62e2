import json
import time

import pytest

from dandyroll_gateway.audit.gather import read_report
from dandyroll_gateway.audit.render import render
from dandyroll_gateway.audit.words import printable
from dandyroll_gateway.ledger.reading.reader import Reader
from dandyroll_gateway.ledger.storage import store
from dandyroll_harness import toy_model
from dandyroll_harness.browser import DESKTOP, PHONE, barriers, chromium, open_page
from dandyroll_harness.commands import invoke
from dandyroll_harness.traffic import DAY, HOSTILE, entry, marked, row

pytestmark = pytest.mark.slow


@pytest.fixture(scope="module")
def browser():
    with chromium() as browser:
        yield browser


@pytest.fixture(scope="module")
def mixed_file(mixed_folder, tmp_path_factory):
    file = tmp_path_factory.mktemp("page") / "report.html"
    assert invoke("audit", "--config", mixed_folder, file).stderr == ""
    return file


def written(client, entries, file):
    store.write(client, entries)
    file.write_bytes(render(read_report(Reader(client)), "html"))
    return file


def check_sound(page, viewport):
    assert len(page.fetched) == 1 and page.complaints == []
    assert page.evaluate("[...document.images].every(image => image.naturalWidth > 0)")
    assert page.evaluate("document.documentElement.scrollWidth") <= viewport["width"]


@pytest.mark.parametrize("viewport", [DESKTOP, PHONE], ids=["desktop", "phone"])
def test_the_first_screen_has_one_answer_offline(browser, mixed_folder, mixed_file, viewport):
    report = json.loads(invoke("audit", "--config", mixed_folder, "--format", "json").stdout)
    headline, page = report["headline"], open_page(browser, mixed_file, viewport)
    check_sound(page, viewport)
    assert page.locator("main strong").all_inner_texts() == [f"{headline['detectable_responses']:.0%}"]
    assert f"{headline['marked_responses']:.0%} of responses" in page.inner_text("#verified")
    assert "token" not in page.inner_text("#answer") + page.inner_text("#outcomes")
    assert page.locator("#alerts").bounding_box()["y"] < viewport["height"]
    assert page.locator("#alerts li:not(:has(a))").count() == 0
    assert page.evaluate("[...document.links].every(link => document.querySelector(link.hash))")
    assert f"The latest 10 of {sum(report['total']['long_unmarked'].values())}" in page.inner_text("#long")

    assert page.locator("img").count() == 4 * 2 + 4
    counts = page.locator("#carrier .bar-row > .count").all_inner_texts()
    assert sum(int(count.replace(",", "")) for count in counts) == report["total"]["tokens"]
    assert "acme-2" in page.inner_text("#rotations") and "no statement of compliance" in page.inner_text("#long")
    assert barriers(page) == []


@pytest.mark.parametrize(("width", "media"), [(320, "screen"), (870, "screen"), (1920, "screen"), (688, "print")])
def test_no_figure_is_hidden_and_no_name_is_broken(browser, mixed_file, width, media):
    page = open_page(browser, mixed_file, {"width": width, "height": 1000})  # 688 is A4 within the margins
    page.emulate_media(media=media)
    assert page.evaluate("document.documentElement.scrollWidth") <= width
    assert page.locator(".id").count() == 10
    assert page.evaluate(
        "[...document.querySelectorAll('.id, .whole')].every(name => name.getClientRects().length <= 1)"
    )
    if media == "print":
        assert 3 <= page.pdf(format="A4").count(b"/Type /Page\n") <= 14


def test_hostile_labels_stay_text(browser, client, rng, tmp_path):
    rows = [row(marked(rng, 40, 0.05)) for _ in range(30)] + [row(toy_model.unmarked(rng, 250, 0.5), "off")]
    entries = [entry(one, time.time(), rng, model=label, workload=label) for label in HOSTILE for one in rows]
    page = open_page(browser, written(client, entries, tmp_path / "report.html"), PHONE)
    check_sound(page, PHONE)
    workloads = page.locator("#groups table").first.locator("td:nth-child(3)")
    assert set(workloads.all_text_contents()) == set(map(printable, HOSTILE))
    assert page.locator("script, [onerror], #advice b").count() == 0


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize(
    ("status", "length", "days"),
    [("weak", 0, [0]), ("off", 300, [0, 1]), ("marked", 30, [0, 390]), ("missing", 9, [3])],
)
def test_the_smallest_ledgers_make_a_page(browser, client, rng, tmp_path, status, length, days):
    one = row(toy_model.unmarked(rng, length, 0.5), status)
    file = written(client, [entry(one, time.time() - day * DAY, rng) for day in days], tmp_path / "report.html")
    page = open_page(browser, file)
    check_sound(page, DESKTOP)
    assert (" 100% of" if status == "marked" else " 0% of") in page.inner_text("#verified")
    assert page.locator("img, .columns").count() == 0 and "prose" in page.inner_text("#left-out")
    assert "nan" not in page.inner_text("body").lower().split()
