"""The local engine's batching, against transformers' own forward pass."""

import numpy as np
import pytest

from dandyroll_engine.local import DEFAULT_MODEL
from dandyroll_engine.sampling import Sampling

pytestmark = pytest.mark.model


def test_ragged_batches_give_the_raw_logprobs_of_a_plain_forward_pass():
    import torch
    from transformers import AutoModelForCausalLM

    from dandyroll_engine.local.choice import GenerationParams
    from dandyroll_engine.local.engine import Engine

    engine = Engine(max_batch=2, raw_logprobs=True)
    prompts = [engine.chat_prompt("Name a colour."), [504], engine.tokenizer.encode("def add(a, b):")]
    requests = [
        GenerationParams(prompt, length, Sampling(0.5, top_k=5), seed=0, ignore_eos=True)
        for prompt, length in zip(prompts, (8, 3, 6), strict=True)
    ]
    plain = AutoModelForCausalLM.from_pretrained(DEFAULT_MODEL, dtype=torch.float32)
    for request, choice in zip(requests, engine.generate(requests), strict=True):
        with torch.inference_mode():
            logits = plain(torch.tensor([[*request.prompt, *choice.tokens]])).logits[0, len(request.prompt) - 1 : -1]
        expected = logits.log_softmax(-1).numpy()[np.arange(request.max_tokens), choice.tokens]
        assert choice.generation.logprobs == pytest.approx(expected, abs=1e-3)
    assert engine.load == 0
