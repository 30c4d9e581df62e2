"""Loaded by every process of a test vLLM: lets its GPU model runner work under Triton's interpreter."""

import dataclasses
import gc
import importlib.abc
import importlib.machinery
import os
import sys

gc.set_threshold(50_000)  # the imports and the interpreter make millions of objects


def claim_triton(importing):
    importing.HAS_TRITON = True  # vLLM looks for a driver, which the interpreter does not need


def hasten(interpreter):
    """Drop two kinds of bookkeeping that take most of the interpreter's time and change no result."""
    builder, patch, launch = interpreter.interpreter_builder, interpreter._patch_lang, interpreter.GridExecutor.__call__
    builder.options = dataclasses.replace(builder.options, sanitize_overflow=False)

    # It patches triton.language anew at each call of a device function; once a module and launch is enough.
    patched = set()

    def patch_once(function):
        if function.__module__ not in patched:
            patched.add(function.__module__)
            return patch(function)
        return None

    def launch_afresh(*arguments, **options):
        patched.clear()
        return launch(*arguments, **options)

    interpreter._patch_lang, interpreter.GridExecutor.__call__ = patch_once, launch_afresh


def mend_masks(interpreter):
    """In Triton 3.9 a scalar comparison stops being boolean when broadcast, which breaks grammars and n-gram drafts."""
    splat = interpreter.InterpreterBuilder.create_splat

    def splat_keeping_booleans(builder, result_type, scalar):
        if scalar.data.dtype == bool:
            scalar = interpreter.TensorHandle(scalar.data, interpreter.tl.int1)
        return splat(builder, result_type, scalar)

    interpreter.InterpreterBuilder.create_splat = splat_keeping_booleans


def supply_log1p(libdevice):
    """The interpreter has none of libdevice. vLLM needs this much for probabilistic drafts."""

    def log1p(x):
        import triton.language as tl

        return tl.log(x.to(tl.float64) + 1).to(x.dtype)

    libdevice.log1p = log1p


def widen_blocks(*launchers):
    """The interpreter pays by the block, not by the token, so give the vocabulary a single one."""

    def hook(module):
        for function in (getattr(module, name) for name in launchers):
            constants = [65536 if value in (1024, 8192) else value for value in function.__code__.co_consts]
            function.__code__ = function.__code__.replace(co_consts=tuple(constants))

    return hook


def truncate_with_torch(ops):
    """0.36 wants a CPU operator that the binaries of 0.32 lack, and 0.32 a kernel that interprets slowly."""
    ops.apply_top_k_top_p_cpu = ops.apply_top_k_top_p_triton = ops.apply_top_k_top_p_pytorch


def keep_async_scheduling(cpu):
    """The CPU platform turns it off, even where it is asked for. A GPU has it by default."""
    update = cpu.CpuPlatform.check_and_update_config.__func__

    def update_but_for_scheduling(platform, config):
        asked = config.scheduler_config.async_scheduling
        update(platform, config)
        config.scheduler_config.async_scheduling = asked

    if os.environ.get("DANDYROLL_TEST_ASYNC"):
        cpu.CpuPlatform.check_and_update_config = classmethod(update_but_for_scheduling)


HOOKS = {
    "vllm.platforms.cpu": keep_async_scheduling,
    "triton.language.extra.libdevice": supply_log1p,
    "triton.runtime.interpreter": lambda module: (hasten(module), mend_masks(module)),
    "vllm.triton_utils.importing": claim_triton,
    "vllm.v1.sample.ops.topk_topp_sampler": truncate_with_torch,
    "vllm.v1.worker.gpu.sample.gumbel": widen_blocks("apply_temperature", "gumbel_sample"),
    "vllm.v1.worker.gpu.sample.logprob": widen_blocks("compute_token_logprobs", "compute_topk_scores"),
    "vllm.v1.worker.gpu.sample.min_p": widen_blocks("apply_min_p"),
    "vllm.v1.worker.gpu.spec_decode.rejection_sampler_utils": widen_blocks("rejection_sample"),
}


class AfterImport(importlib.abc.MetaPathFinder):
    def find_spec(self, name, path, target=None):
        if name not in HOOKS:
            return None
        spec = importlib.machinery.PathFinder.find_spec(name, path)
        execute = spec.loader.exec_module
        spec.loader.exec_module = lambda module: (execute(module), HOOKS[name](module))
        return spec


sys.meta_path.insert(0, AfterImport())
