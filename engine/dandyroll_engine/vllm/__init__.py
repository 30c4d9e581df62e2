"""The vLLM plugin: a key, scheme, width and dedup scope for each request, in one engine.

Start at `frontend`, which runs in vLLM's API server, and at `worker`, which runs beside the model.
"""

from pathlib import Path
from typing import Any
from urllib.parse import quote, unquote

_KEYS = "dandyroll_keys"


def serve_flags(keys: Path) -> list[str]:
    """Return the flags for `vllm serve`. The path is percent-encoded, so that a shell neither splits nor expands it."""
    return [
        f"--worker-cls={__name__}.worker.Worker",
        f"--middleware={__name__}.frontend.Admission",
        f"--additional-config.{_KEYS}={quote(str(keys.absolute()))}",
        "--logprobs-mode=processed_logprobs",
    ]


class UnsupportedEngineError(RuntimeError):
    def __init__(self, reason: str) -> None:
        super().__init__(f"Dandyroll cannot mark this engine's output: {reason}")


def keys_folder(vllm_config: Any) -> Path:
    if _KEYS not in vllm_config.additional_config:
        raise UnsupportedEngineError("it has no key folder; start it with all that `dandyroll vllm-args` prints")
    return Path(unquote(vllm_config.additional_config[_KEYS]))
