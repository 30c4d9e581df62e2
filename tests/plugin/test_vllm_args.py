import shlex
import subprocess
from types import SimpleNamespace

from dandyroll_engine.vllm.compatibility import keys_folder
from dandyroll_harness.processes import DANDYROLL, dandyroll


def test_the_flags_survive_a_shell_unquoted(tmp_path):
    keys = tmp_path / "100% of\tmy *keys* é"
    keys.mkdir()
    script = f"printf '%s\\n' $({shlex.join([*DANDYROLL, 'vllm-args', '--keys', keys.name])})"
    lines = subprocess.check_output(["sh", "-c", script], cwd=tmp_path, text=True).splitlines()
    flags = dict(line.split("=") for line in lines)
    config = SimpleNamespace(additional_config={"dandyroll_keys": flags["--additional-config.dandyroll_keys"]})
    assert keys_folder(config) == keys and flags["--logprobs-mode"] == "processed_logprobs"


def test_a_wrong_folder_prints_a_flag_that_stops_vllm(tmp_path):
    """A shell ignores a failure inside $(...), and with no flags vLLM would start and serve unmarked text."""
    result = dandyroll("vllm-args", "--keys", tmp_path / "kyes", check=False)
    assert result.returncode != 0 and "kyes is not a folder" in result.stderr
    assert "--worker-cls=" in result.stdout
