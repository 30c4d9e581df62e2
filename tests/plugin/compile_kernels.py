"""Compiles each variant of the GPU kernels for an H100, with no GPU, and prints what each needs.

python -m tests.plugin.compile_kernels
"""

import re
import subprocess
import tempfile

import triton
from triton.backends.compiler import GPUTarget
from triton.compiler import ASTSource

from dandyroll_engine.kernels.gpu import BLOCK, GUMBEL_OPTIONS, TOURNAMENT_OPTIONS, gumbel_kernel, tournament_kernel

TYPES = {
    **dict.fromkeys(["drawn", "slots", "positions", "marks", "seeds", "boards"], "*i64"),
    **dict.fromkeys(["histories", "lengths", "prompt_lengths", "lists"], "*i32"),
    **dict.fromkeys(["logits_stride", "vocabulary", "history_stride", "rows"], "i32"),
    "BLOCK": "constexpr",
}
ALIGNED = ("logits", "logits_stride", "vocabulary", "marks", "histories", "history_stride", "lists")


def compile_for_sm_90(kernel, options, logits, drafts):
    types = TYPES | {"logits": logits, "inputs": "*i32" if drafts else "constexpr"}
    source = ASTSource(
        kernel,
        {name: types[name] for name in kernel.arg_names},
        {"BLOCK": BLOCK} | ({} if drafts else {"inputs": None}),
        {(index,): [["tt.divisibility", 16]] for index, name in enumerate(kernel.arg_names) if name in ALIGNED},
    )
    return triton.compile(source, target=GPUTarget("cuda", 90, 32), options=options)


def registers_and_spill(compiled):
    with tempfile.NamedTemporaryFile(suffix=".cubin") as file:
        file.write(compiled.asm["cubin"])
        file.flush()
        usage = subprocess.check_output([triton.knobs.nvidia.cuobjdump.path, "-res-usage", file.name], text=True)
    return map(int, re.search(r"REG:(\d+) STACK:(\d+)", usage).groups())


if __name__ == "__main__":
    for kernel, options in (gumbel_kernel, GUMBEL_OPTIONS), (tournament_kernel, TOURNAMENT_OPTIONS):
        for logits, drafts in ("*fp32", False), ("*bf16", True):
            registers, spill = registers_and_spill(compile_for_sm_90(kernel, options, logits, drafts))
            print(f"{kernel.__name__} logits={logits} drafts={drafts} registers={registers} spill={spill}")
