"""vLLM's sampler from its source files alone, for a machine that has torch and triton but not vLLM's dependencies.

The files named here run as they are. Every other module of vLLM is a mock, which the sampling step never calls.
"""

import importlib.abc
import importlib.util
import sys
from unittest.mock import MagicMock

import torch
import triton
import triton.language as tl

from dandyroll_engine.prf import dual_keys

FILES = [
    *(f"v1/watermarking/{name}.py" for name in ("gpu_sampler", "gumbel", "watermarker", "detector")),
    *(f"v1/watermarking/prfs/{name}.py" for name in ("__init__", "base", "philox")),
    *(f"v1/worker/gpu/sample/{name}.py" for name in ("sampler", "states", "gumbel", "watermark")),
    *(f"v1/sample/ops/{name}.py" for name in ("topk_topp_sampler", "topk_topp_triton")),
    "v1/worker/gpu/spec_decode/draft_logits.py",
]


def load(package, device):
    """After this, `import vllm...` reads from the folder `package`, of vLLM 0.36. With None, all is mocked."""
    files = {
        f"vllm/{name}".removesuffix(".py").removesuffix("/__init__").replace("/", "."): package / name
        for name in (FILES if package else ())
    }

    class DeviceBacked:
        """For UvaBackedTensor, whose view of pinned memory needs vLLM's binaries."""

        def __init__(self, size, dtype):
            self.cpu = torch.zeros(size, dtype=dtype)
            self.np = self.cpu.numpy()
            self.copy_to_uva()

        def copy_to_uva(self):
            self.gpu = self.cpu.to(device)

    platform = MagicMock(**{"is_cpu.return_value": False, "is_rocm.return_value": False})
    platform.is_cuda.return_value = device.type == "cuda"
    platform.get_device_capability = lambda: torch.cuda.get_device_properties(device)
    real = {
        "vllm.triton_utils": {"HAS_TRITON": True, "tl": tl, "triton": triton},
        "vllm.platforms": {"current_platform": platform},
        "vllm.v1.worker.gpu.buffer_utils": {"UvaBackedTensor": DeviceBacked},
        "vllm.config.watermarking": {
            "derive_watermark_key": lambda key, name: int(dual_keys(key)[int(name == b"key_b")])
        },
    }

    class Importer(importlib.abc.MetaPathFinder, importlib.abc.Loader):
        def find_spec(self, name, path, target=None):
            if name in files:
                return importlib.util.spec_from_file_location(name, files[name])
            return (
                importlib.util.spec_from_loader(name, self, is_package=True) if name.split(".")[0] == "vllm" else None
            )

        def exec_module(self, module):
            def attribute(name):
                if name.startswith("__") or f"{module.__name__}.{name}" in files:
                    raise AttributeError(name)
                return MagicMock()

            vars(module).update(real.get(module.__name__, {}), __getattr__=attribute)

    sys.meta_path.insert(0, Importer())
