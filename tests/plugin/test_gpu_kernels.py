"""Each in a process of its own, as Triton decides on import whether it interprets or compiles."""

import os
import re
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest

from dandyroll_engine.watermark import Watermark
from dandyroll_harness.vllm import HOME, install

pytestmark = pytest.mark.slow

ROOT = Path(__file__).parents[2]
INTERPRETER = {"TRITON_INTERPRET": "1", "PYTHONPATH": str(ROOT / "tests/harness/dandyroll_harness/vllm_site")}


def run(module, *arguments, env=None, without=("scipy", "pydantic")):
    """Without the engine's other dependencies, which a borrowed GPU machine may lack."""
    hide = f"import runpy, sys; sys.modules.update(dict.fromkeys({without!r}))"
    code = f"{hide}; runpy.run_module({module!r}, run_name='__main__')"
    command = [sys.executable, "-c", code, *map(str, arguments)]
    result = subprocess.run(command, env=os.environ | (env or {}), cwd=ROOT, capture_output=True, text=True)
    assert result.returncode == 0, result.stdout + result.stderr
    return result.stdout


def test_interpreted_kernels_draw_the_tokens_of_the_cpu_kernels():
    assert run("dandyroll_harness.gpu_checks", env=INTERPRETER).count("passed") == 4


def test_the_start_up_test_passes_the_kernels_and_catches_each_fault_that_is_put_into_them():
    *broken, sound = run("tests.plugin.broken_kernels", env=INTERPRETER, without=["scipy"]).splitlines()
    assert [" drew a wrong token under " in line for line in broken] == [True] * 5
    assert sound == "none: 56 tokens are right"


def test_kernels_compile_for_sm_90_with_next_to_no_spill():
    spills = re.findall(r"spill=(\d+)", run("tests.plugin.compile_kernels"))
    assert len(spills) == 4 and max(map(int, spills)) <= 128


@pytest.mark.vllm
def test_the_benchmark_runs_on_vllms_kernel_files_alone():
    install()
    table = run("benchmarks.draw_gpu", "--vllm", HOME / "0.36/vllm", "--smoke", env=INTERPRETER)
    assert len(re.findall(r"^\| 2 \|", table, re.MULTILINE)) == 10


@pytest.mark.gpu
def test_kernels_on_a_gpu():
    import torch

    if not torch.cuda.is_available():
        pytest.skip("no CUDA device")
    assert run("dandyroll_harness.gpu_checks").count("passed") == 5


def test_a_scheme_that_a_kernel_does_not_know_is_not_drawn_as_another():
    from dandyroll_engine.kernels import cpu, gpu

    fifth = Watermark(key="a").model_copy(update={"scheme": "fifth"})
    with pytest.raises(AssertionError, match="fifth"):
        gpu.table_row(fifth, 1, False)
    with pytest.raises(AssertionError, match="fifth"):
        cpu.draw(np.zeros((1, 8), np.float32), [cpu.Draw(0, 0, fifth, 1, np.arange(4))])
