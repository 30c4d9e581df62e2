import subprocess
import sys
import venv
from pathlib import Path

import psutil
import pytest

from dandyroll_harness.processes import wait_until

pytestmark = pytest.mark.model


def test_the_demo_runs_from_a_wheel_outside_the_checkout_and_leaves_nothing_running(tmp_path):
    root, python = Path(__file__).parents[2], tmp_path / "venv/bin/python"
    venv.create(tmp_path / "venv")
    pip = [sys.executable, "-m", "pip", "--quiet"]
    subprocess.run([*pip, "wheel", "--no-deps", "--wheel-dir", tmp_path, root], check=True)
    subprocess.run([*pip, "--python", python, "install", "--no-deps", *tmp_path.glob("*.whl")], check=True)
    # Borrow the dependencies. A path in a .pth file does not bring its own .pth files, so not the checkout.
    (packages,) = tmp_path.glob("venv/lib/*/site-packages")
    (packages / "borrowed.pth").write_text(str(Path(psutil.__file__).parents[1]))

    command = [tmp_path / "venv/bin/dandyroll", "demo", "--exit"]
    result = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True)
    assert result.returncode == 0, result.stderr
    story, code, json, greedy = result.stdout.split("\nreceipt req_")[:4]
    assert story.splitlines()[-1].startswith("marked")
    assert all(part.splitlines()[-1].startswith(("marked", "weak")) for part in (code, json))
    assert greedy.splitlines()[-1].startswith("bypassed")
    assert "4 responses" in result.stdout
    assert 'OpenAI(base_url="http://127.0.0.1:' in result.stdout
    assert "<html" in (tmp_path / "dandyroll-report.html").read_text()
    wait_until(lambda: not any(str(tmp_path) in str(process.info) for process in psutil.process_iter(["cmdline"])))
