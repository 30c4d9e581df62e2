"""The `vllm serve` line that gives a backend what the config says it has."""

import json
import shlex
from pathlib import Path

from dandyroll_engine.keys import key_path
from dandyroll_engine.watermark import Watermark


def serve_line(model: str, keys: Path, mark: Watermark | None, *, plugin: bool) -> str:
    start = f"vllm serve {shlex.quote(model)}"
    if plugin:
        return f"{start} $(dandyroll vllm-args --keys {shlex.quote(str(keys.resolve()))})"
    start += " --logprobs-mode processed_logprobs"
    if mark is None:
        return start
    settings = {
        "algorithm": mark.scheme,
        "key_file": str(key_path(keys.resolve(), mark.key)),
        "context_width": mark.context_width,
        "deduplicate_contexts": mark.dedup,
    }
    return f"{start} --watermark-config {shlex.quote(json.dumps(settings | mark.parameters))}"
