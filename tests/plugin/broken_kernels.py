"""Runs the plugin's start-up test on the GPU kernels, interpreted: once with each fault, and then as they are."""

import sys
import tempfile
from importlib.util import module_from_spec, spec_from_file_location
from pathlib import Path

import numpy as np
import torch

from dandyroll_engine.kernels import gpu
from dandyroll_engine.kernels.selftest import WrongDrawError, self_test
from dandyroll_harness import vllm_files

DEVICE = torch.device("cpu")
FAULTS = {
    "a temperature that is off": (
        "values -= tl.log(-tl.log(uniform(words)))",
        "values -= 0.7 * tl.log(-tl.log(uniform(words)))",
    ),
    "words in the wrong order": (
        "tl.interleave(a, c), tl.interleave(b, d)",
        "tl.interleave(a, b), tl.interleave(c, d)",
    ),
    "no dedup": ("keyed = tl.max(same.to(tl.int32)) == 0", "keyed = tl.max(same.to(tl.int32)) < 2"),
    "a tournament that favours its losers": ("+ losing / total) / total", "+ 1.0) / total"),
    "a green list turned round": ("start, BLOCK) < cut.to(tl.uint32)", "start, BLOCK) >= cut.to(tl.uint32)"),
}


def outcome(folder, name, right="", wrong=""):
    from dandyroll_engine.vllm import sampler

    source = Path(gpu.__file__).read_text()
    assert right in source
    (path := folder / f"{name.replace(' ', '_')}.py").write_text(source.replace(right, wrong))
    spec = spec_from_file_location(path.stem, path)
    spec.loader.exec_module(kernels := sys.modules.setdefault(path.stem, module_from_spec(spec)))
    sampler.gpu = kernels
    try:
        return f"{self_test(lambda slots: sampler.GpuMarker(slots, DEVICE), DEVICE, 500, repeats=4)} tokens are right"
    except WrongDrawError as error:
        return str(error)


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as name, np.errstate(all="ignore"):
        vllm_files.load(None, DEVICE)
        for fault, change in (FAULTS | {"none": ()}).items():
            print(f"{fault}: {outcome(Path(name), fault, *change)}")
