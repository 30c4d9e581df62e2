"""The README's production steps from the wheel alone. test_stock_vllm.py follows them against real vLLM."""

import pytest
from tokenizers import Tokenizer, models, pre_tokenizers

from dandyroll_harness.calls import body
from dandyroll_harness.installs import Install
from dandyroll_harness.processes import free_port
from dandyroll_harness.scripted_backend import VOCABULARY, scripted_backend, word

pytestmark = pytest.mark.slow


@pytest.mark.parametrize("resolution", ["highest", "lowest-direct"])
def test_it_works_with_the_newest_libraries_and_the_oldest_allowed(resolution, tmp_path, redis_url):
    tokenizer = Tokenizer(models.WordLevel({word(token).strip(): token for token in range(VOCABULARY)}, "w0"))
    tokenizer.pre_tokenizer = pre_tokenizers.WhitespaceSplit()
    tokenizer.save(str(tmp_path / "tokenizer.json"))

    install, port = Install(tmp_path, resolution), free_port()
    install.init("--plugin", "--backend", f"http://127.0.0.1:{port}")
    with (install.config / "dandyroll.yaml").open("a") as settings:
        settings.write(f"    tokenizer: {tmp_path}\nredis: {redis_url}\ntimeouts: {{connect: 1m}}\n")
    with scripted_backend(install.config / "keys", port=port):
        install.follow_the_readme(**body(max_tokens=200))
