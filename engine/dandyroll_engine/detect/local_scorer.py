"""A scorer that runs in this process. It is the only part of detection that imports torch."""

from typing import Any

import numpy as np
import torch
import transformers

from dandyroll_engine import DetectionError
from dandyroll_engine.detect.scorer import RIVALS, Messages, Reading, Scorer

_STEP = 512
"""Tokens in one forward pass, which bounds the memory that their logits take."""


class LocalScorer(Scorer):
    """A Hugging Face model, loaded in this process."""

    def __init__(self, model: str) -> None:
        """`model` is a name on the Hugging Face hub, or a folder."""
        transformers.logging.disable_progress_bar()  # type: ignore[no-untyped-call]
        self.name = self.tokenizer = model
        self._device, dtype = ("cuda", "auto") if torch.cuda.is_available() else ("cpu", torch.float32)
        try:
            self._tokenizer: Any = transformers.AutoTokenizer.from_pretrained(model)
            self._model: Any = transformers.AutoModelForCausalLM.from_pretrained(model, dtype=dtype)
        except (OSError, ValueError) as error:
            raise DetectionError(f"the scorer {model} cannot be loaded: {str(error).splitlines()[0]}") from None
        self._model.to(self._device)
        if self._device == "cpu":
            multiply_in_bfloat16(self._model)
        self.window = getattr(self._model.config.get_text_config(), "max_position_embeddings", 2048)

    def chat_tokens(self, messages: Messages) -> list[int] | None:
        if not self._tokenizer.chat_template:
            return None
        return list(self._tokenizer.apply_chat_template(messages, add_generation_prompt=True, return_dict=False))

    def plain_tokens(self, prompt: str) -> list[int]:
        return list(self._tokenizer.encode(prompt))

    @torch.inference_mode()
    def read_window(self, context: list[int], tokens: list[int]) -> Reading:
        ids = torch.tensor(context + tokens, device=self._device)
        cache, parts = None, []
        for start in range(0, len(ids) - 1, _STEP):
            end = min(start + _STEP, len(ids) - 1)
            following = ids[max(start + 1, len(context)) : end + 1, None]
            output = self._model(ids[None, start:end], cache=cache, logits_to_keep=max(1, len(following)))
            cache = output.cache
            if len(following):
                logits = output.logits[0].float()
                total, own = logits.logsumexp(dim=1, keepdim=True), logits.gather(1, following)
                rival_logits, rivals = logits.scatter_(1, following, -torch.inf).topk(RIVALS)
                parts.append(((own - total)[:, 0].double(), rivals, (rival_logits - total).double()))
        return Reading(*(np.asarray(torch.cat(columns).cpu()) for columns in zip(*parts, strict=True)))


class _Linear(torch.nn.Module):
    """Takes and gives float32, so that rounding errors do not add up from layer to layer."""

    def __init__(self, exact: torch.nn.Linear) -> None:
        super().__init__()
        self._weight, self._bias = exact.weight.detach().bfloat16(), exact.bias

    def forward(self, inputs: torch.Tensor) -> torch.Tensor:
        outputs = torch.nn.functional.linear(inputs.bfloat16(), self._weight).float()
        return outputs if self._bias is None else outputs + self._bias


def multiply_in_bfloat16(network: torch.nn.Module) -> None:
    """Do matrix products in bfloat16, which is four times as fast, if the processor has instructions for it."""
    if torch.cpu._is_avx512_bf16_supported():
        for parent in list(network.modules()):
            for name, child in parent.named_children():
                if isinstance(child, torch.nn.Linear):
                    setattr(parent, name, _Linear(child))
