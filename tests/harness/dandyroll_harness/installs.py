"""The wheel in an environment of its own, with none of the libraries that only development brings."""

import json
import os
import re
import subprocess
import sys
from contextlib import suppress
from pathlib import Path

import docx
import httpx
import openai

from dandyroll_harness.processes import free_port, running, wait_until

REPOSITORY = Path(__file__).parents[3]


def _run(*command, **options):
    result = subprocess.run(list(map(str, command)), capture_output=True, text=True, **options)
    assert result.returncode == 0, result.stdout + result.stderr
    return result.stdout


class Install:
    """`resolution` is uv's: `highest`, or `lowest-direct` for the oldest libraries that pyproject.toml allows."""

    def __init__(self, folder, resolution="highest", extras=()):
        self.folder, self.config, self._bin = folder, folder / "cfg", folder / "venv/bin"
        uv = sys.executable, "-m", "uv"
        _run(*uv, "build", "--wheel", "--out-dir", folder, REPOSITORY)
        _run(*uv, "venv", "--python", sys.executable, folder / "venv")
        # The requirements are named beside the wheel, or uv would not count them as direct.
        wanted = "-r", REPOSITORY / "pyproject.toml", *(f"--extra={extra}" for extra in extras), *folder.glob("*.whl")
        options = "--python", self._bin / "python", "--resolution", resolution, "--only-binary", ":all:"
        _run(*uv, "pip", "install", *options, *wanted)
        self.env = {"PATH": str(self._bin), "PYTHONPATH": "", "PYTHONDONTWRITEBYTECODE": ""}

    def __call__(self, *arguments):
        return _run(self._bin / "dandyroll", *arguments, env=os.environ | self.env, cwd=self.folder)

    def init(self, *options):
        self.token, self.auditor_token = re.findall(r"dr-\S+", self("init", self.config, *options))

    def follow_the_readme(self, **request):
        """From `check` on. The request's reply must be marked, counted, and found again from its text."""
        assert "FAIL" not in self("check", "--config", self.config)
        port, log = free_port(), self.folder / "gateway.log"
        url = f"http://127.0.0.1:{port}"

        def ready():
            assert gateway.poll() is None, log.read_text()
            with suppress(httpx.TransportError):
                return httpx.get(f"{url}/readyz").is_success

        command = [self._bin / "dandyroll", "serve", "--config", self.config, "--listen", port]
        with running(command, log, self.env) as gateway:
            wait_until(ready, 600)
            client = openai.OpenAI(base_url=f"{url}/v1", api_key=self.token, max_retries=0)
            chunks = client.chat.completions.create(stream=True, **request)
            text = "".join(chunk.choices[0].delta.content or "" for chunk in chunks)
            with httpx.Client(base_url=url, follow_redirects=True, timeout=300) as browser:
                browser.post("/console/sign-in", files={"token": (None, self.auditor_token)}).raise_for_status()
                wait_until(lambda: "can be traced to us" in browser.get("/").text, 300)
            gateway.terminate()
            assert gateway.wait(120) == 0, log.read_text()

        self("audit", "--config", self.config, "--since", "7d", "report.html")
        assert "<html" in (self.folder / "report.html").read_text()
        report = json.loads(self("audit", "--config", self.config, "--format", "json"))
        assert (report["total"]["responses"], report["total"]["statuses"]["marked"]) == (1, 1)

        (self.folder / "suspect.txt").write_text(text)
        (document := docx.Document()).add_paragraph(text)
        document.save(self.folder / "suspect.docx")
        results = self("detect", "--config", self.config, "--sign", "suspect.txt", "suspect.docx").splitlines()
        assert [json.loads(result)["verdict"] for result in results] == ["watermarked"] * 2
