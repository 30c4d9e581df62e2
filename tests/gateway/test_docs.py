"""The manual's commands run, and its links lead somewhere."""

import ast
import os
import re
import sys
from pathlib import Path

import pytest

from dandyroll_harness.processes import free_port, running

ROOT = Path(__file__).parents[2]
PAGES = [*ROOT.glob("*.md"), *ROOT.glob("docs/*.md")]


@pytest.mark.model
def test_the_walkthrough_runs_as_written(tmp_path):
    script = "".join(re.findall(r"```sh\n(.*?)```", (ROOT / "docs/walkthrough.md").read_text(), re.DOTALL))
    ports = {"8000": str(free_port()), "8080": str(free_port())}
    script = re.sub("|".join(ports), lambda port: ports[port[0]], script)
    env, log = {"PATH": f"{Path(sys.executable).parent}:{os.environ['PATH']}"}, tmp_path / "output"
    with running(["bash", "-euo", "pipefail", "-c", f"cd {tmp_path}\n{script}"], log, env) as shell:
        assert shell.wait() == 0, log.read_text()
    promised = (
        "x-dandyroll-watermark: off", "this is a forecast", "marks with acme-1", "x-dandyroll-watermark: on",
        '"status": "marked"', "x-dandyroll-watermark: bypassed",
        "temperature-zero", "story.txt: watermarked", "3 responses",
    )  # fmt: skip
    assert re.search(".*".join(promised), log.read_text(), re.DOTALL), log.read_text()
    assert "<html" in (tmp_path / "report.html").read_text()


def anchors(page):
    headings = re.findall(r"^#+ (.*)", page.read_text(), re.MULTILINE)
    return {re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings}


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_every_link_leads_to_a_file_and_a_heading(page):
    for target, anchor in re.findall(r"\]\((?!https?:)([^)#]*)#?([^)]*)\)", page.read_text()):
        linked = page.parent / target if target else page
        assert linked.exists() and (not anchor or anchor in anchors(linked)), f"{target}#{anchor}"


def test_the_architecture_names_code_that_exists():
    places = re.findall(r"`([\w/]+\.py):?([\w.]*)`", (ROOT / "docs/architecture.md").read_text())
    assert places
    for path, names in places:
        package, _, rest = path.partition("/")
        own = ROOT / package / f"dandyroll_{package}" / rest
        node = ast.parse((own if own.exists() else ROOT / "gateway/dandyroll_gateway" / path).read_text())
        for name in filter(None, names.split(".")):
            node = next((child for child in node.body if getattr(child, "name", None) == name), None)
            assert node, f"{path}:{names}"
