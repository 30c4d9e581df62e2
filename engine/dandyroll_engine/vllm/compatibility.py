"""What the plugin assumes of vLLM. An engine that differs is refused, since it would serve unmarked text."""

import inspect
from pathlib import Path
from pkgutil import resolve_name
from typing import Any
from urllib.parse import unquote

KEYS_SETTING = "dandyroll_keys"
"""The entry of vLLM's `additional_config` that names the key folder."""

_SAMPLER = "vllm.v1.worker.gpu.sample.sampler:Sampler"
_REJECTION = "vllm.v1.worker.gpu.spec_decode.rejection_sampler"

# For each hook, the parameter lists that the plugin can work with. "..." stands for any more.
HOOKS = {
    f"{_SAMPLER}.add_request": ["self req_idx sampling_params", "self req_idx prompt_len sampling_params"],
    f"{_SAMPLER}.apply_staged_writes": ["self"],
    f"{_SAMPLER}._sample_random": [
        f"self processed_logits expanded_idx_mapping idx_mapping_np pos top_k top_p {fused}"
        for fused in ("use_fused_sampler", "use_flashinfer")
    ],
    "vllm.v1.engine.input_processor:InputProcessor._validate_params": ["self params ..."],
}
SPECULATION_HOOKS = {
    f"{_REJECTION}:RejectionSampler._verify": [
        "self logits draft_logits draft_sampled pos cu_num_logits idx_mapping idx_mapping_np ..."
    ],
    f"{_REJECTION}:rejection_sample": [
        f"target_logits {drafts} draft_sampled cu_num_logits pos idx_mapping expanded_idx_mapping expanded_local_pos"
        " temperature seed num_speculative_steps ..."
        for drafts in ("draft_logits", "draft_logits_cache")
    ],
}
_OUTPUTS = "vllm.v1.engine.output_processor:OutputProcessor"
SIDE_CHANNEL_HOOKS = {
    f"{_OUTPUTS}.add_request": ["self request ..."],
    f"{_OUTPUTS}._finish_request": ["self req_state ..."],
    "vllm.v1.engine.logprobs:LogprobsProcessor.update_from_output": [
        "self output",
        "self output packed_logprobs output_idx",
    ],
}


class UnsupportedEngineError(RuntimeError):
    def __init__(self, reason: str) -> None:
        super().__init__(f"Dandyroll cannot mark this engine's output: {reason}")


def keys_folder(vllm_config: Any) -> Path:
    if KEYS_SETTING not in vllm_config.additional_config:
        raise UnsupportedEngineError("it has no key folder; start it with all that `dandyroll vllm-args` prints")
    return Path(unquote(vllm_config.additional_config[KEYS_SETTING]))


def has_side_channel_hooks() -> bool:
    """Return whether this vLLM can send the side channel. If not, log-probabilities come in vLLM's own way."""
    try:
        _check_hooks(SIDE_CHANNEL_HOOKS)
    except UnsupportedEngineError:
        return False
    return True


def check_config(vllm_config: Any) -> None:
    """Refuse an engine for what can be told before its model is loaded."""
    if not (keys := keys_folder(vllm_config)).is_dir():
        raise UnsupportedEngineError(f"the key folder {keys} does not exist")
    if vllm_config.watermark_config is not None:
        raise UnsupportedEngineError("the plugin replaces --watermark-config; leave that out")
    if not getattr(vllm_config, "use_v2_model_runner", True):
        raise UnsupportedEngineError("it runs Model Runner V1; set VLLM_USE_V2_MODEL_RUNNER=1")
    _check_hooks(HOOKS)
    if (speculation := vllm_config.speculative_config) is not None:
        if (method := speculation.rejection_sample_method) not in ("standard", "block"):
            raise UnsupportedEngineError(
                f"rejection_sample_method={method!r} keeps drafts that the model did not choose; use 'standard'"
            )
        _check_hooks(SPECULATION_HOOKS)


def check_runner(runner: Any) -> None:
    """Refuse a model that brings a sampler of its own, which need not call the hooks."""
    expected = {"sampler": _SAMPLER}
    if runner.speculative_config is not None:
        expected["rejection_sampler"] = f"{_REJECTION}:RejectionSampler"
    for name, known in expected.items():
        if (found := type(getattr(runner, name, None))) is not resolve_name(known):
            raise UnsupportedEngineError(f"its {name} is {found.__module__}.{found.__name__}, not {known}")


def _check_hooks(hooks: dict[str, list[str]]) -> None:
    for name, known in hooks.items():
        try:
            found = " ".join(inspect.signature(resolve_name(name)).parameters)
        except (ImportError, AttributeError):
            raise UnsupportedEngineError(f"this vLLM has no {name}") from None
        if not any(found == form or (form.endswith("...") and f"{found} ".startswith(form[:-3])) for form in known):
            raise UnsupportedEngineError(f"this vLLM's {name} takes ({found}), not ({known[0]})")
