"""A command that cannot do its job says why in one line, whatever is wrong with its surroundings."""

import os
import resource
import shlex
import subprocess
import sys

import pytest
from tokenizers import Tokenizer, models, pre_tokenizers

from dandyroll_harness.processes import DANDYROLL, dandyroll, redis_server


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    """Holds the configs `good` and `stateless`, whose state would lie inside a file."""
    folder = tmp_path_factory.mktemp("failures")
    (folder / "file").write_text("w1 w2 w3 w4 w5 w6 w7 w8")
    (folder / "signed.json").write_text(r'{"signed": "\ud800.a.b"}')
    tokenizer = Tokenizer(models.WordLevel({f"w{number}": number for number in range(9)}, "w0"))
    tokenizer.pre_tokenizer = pre_tokenizers.Whitespace()
    tokenizer.save(str(folder / "tokenizer.json"))
    with redis_server(folder / "redis") as redis:
        for name, line in (("good", f"redis: {redis.url}"), ("stateless", "state: ../file/state")):
            dandyroll("init", folder / name)
            with (folder / name / "dandyroll.yaml").open("a") as settings:
                print(line, file=settings)
        yield folder


def shell(folder, line, **options):
    command = ["bash", "-c", f"{shlex.join(DANDYROLL)} {line}"]
    return subprocess.run(command, cwd=folder, text=True, timeout=120, **{"capture_output": True} | options)


DETECT = "detect --keys good/keys --scheme gumbel --tokenizer tokenizer.json"


@pytest.mark.parametrize(
    ("line", "cause"),
    [
        (f"{DETECT} file >/dev/full", "No space left"),
        ("audit --config good >/dev/full", "No space left"),
        ("keys list --config good >/dev/full", "No space left"),
        ("--help >/dev/full", "No space left"),
        ("token >&-", "output is closed"),
        (f"{DETECT} - <&-", "-: "),
        ("detect --config stateless file", "file/state"),
        ("audit --config stateless", "file/state"),
        ("keys list --config stateless", "file/state"),
        ("serve --config stateless --listen 0", "file/state"),
        ("keys new x --keys file/sub", "file/sub: Not a directory"),
        ("verify signed.json --public-key good/keys/signing.pub", ""),
    ],
)
def test_a_failure_is_one_line_that_names_the_cause(folder, line, cause):
    result = shell(folder, line)
    (message,) = result.stderr.splitlines()
    assert result.returncode == 1
    assert cause in message
    assert "secret" not in message


def test_an_argument_that_is_not_utf8_is_refused_without_being_quoted(folder):
    result = shell(folder, r"audit --config good --tenant $'secret\xff'")
    assert result.returncode == 2 and "UTF-8" in result.stderr.splitlines()[-1]
    assert "secret" not in result.stderr and "Traceback" not in result.stderr


def test_a_reader_that_has_left_is_not_complained_about(folder):
    reader, writer = os.pipe()
    os.close(reader)
    result = shell(folder, "audit --config good", capture_output=False, stdout=writer, stderr=subprocess.PIPE)
    os.close(writer)
    assert (result.returncode, result.stderr) == (1, "")


def test_a_fault_of_our_own_is_located_and_its_message_withheld():
    broken = "import secrets; secrets.token_urlsafe = lambda size: {}['hunter2']"
    command = [sys.executable, "-c", f"{broken}; from dandyroll_gateway.cli import main; main(['token'])"]
    result = subprocess.run(command, capture_output=True, text=True)
    assert "a fault in Dandyroll: KeyError in " in result.stderr
    assert "hunter2" not in result.stderr


def disk_full_after(size):
    return lambda: resource.setrlimit(resource.RLIMIT_FSIZE, (size, size))


@pytest.mark.parametrize("line", ["keys new late-1", "keys rotate acme"])
def test_a_failed_write_leaves_the_config_as_it_was(folder, line):
    def files():
        return {path: path.read_bytes() for path in (folder / "good").rglob("*") if path.is_file()}

    before = files()
    result = shell(folder, f"{line} --config good", preexec_fn=disk_full_after(0))
    assert "File too large" in result.stderr
    assert files() == before


def test_a_failed_init_can_be_run_again(tmp_path):
    assert "File too large" in shell(tmp_path, "init new", preexec_fn=disk_full_after(100)).stderr
    dandyroll("init", tmp_path / "new")
