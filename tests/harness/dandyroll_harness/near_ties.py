"""What `unmarkable: near_ties` promises a caller at temperature 0, checked through the gateway on any real backend."""

import json

from dandyroll_engine.sampling import NEAR_TIES_MARGIN, NEAR_TIES_TEMPERATURE
from dandyroll_harness.gateway import gateway, write_config
from dandyroll_harness.processes import dandyroll

STORY = [{"role": "user", "content": "Write a long story about a lighthouse keeper."}]
_SCHEMA = {"type": "object", "properties": {"story": {"type": "string", "minLength": 300}}, "required": ["story"]}
AS_JSON = {"response_format": {"type": "json_schema", "json_schema": {"name": "story", "schema": _SCHEMA}}}
AS_TOOL_CALL = {
    "tools": [{"type": "function", "function": {"name": "tell", "parameters": _SCHEMA}}],
    "tool_choice": {"type": "function", "function": {"name": "tell"}},
}


def margins(choice):
    """How many nats each token lies below the likeliest, from log-probabilities taken after the temperature."""
    entries = choice.logprobs.content
    return [
        (max(top.logprob for top in entry.top_logprobs) - entry.logprob) * NEAR_TIES_TEMPERATURE for entry in entries
    ]


def assert_marked_and_repeatable(folder, backend, mark, redis_url, model, *others):
    """Returns a choice for the story, and one for each of `others`, which are more fields of the same request."""
    write_config(folder, [backend], {"acme": {"watermark": mark, "unmarkable": "near_ties"}}, redis=redis_url)
    asked = {"model": model, "messages": STORY, "temperature": 0, "max_tokens": 56, "logprobs": True, "top_logprobs": 2}
    with gateway(folder) as running:
        create = running.client("acme", timeout=800).chat.completions.with_raw_response.create

        def marked_choice(fields):
            reply = create(**asked | fields)
            assert reply.headers["x-dandyroll-watermark"] == "on"
            assert reply.headers["x-dandyroll-warning"] == "temperature-zero, near-ties"
            record = running.receipt("acme", reply.headers["x-request-id"])
            assert (record["status"], record["warnings"]) == ("marked", ["temperature-zero", "near-ties"])
            (choice,) = reply.parse().choices
            assert 0 < max(margins(choice)) <= NEAR_TIES_MARGIN + 1e-3
            return choice

        # In bfloat16, a probe that shares a batch with the request can change its logits, as it would a greedy one's.
        texts = []
        while (story := marked_choice({"seed": len(texts)})).message.content not in texts:
            texts.append(story.message.content)
            assert len(texts) < 4, texts

        (folder / "reply.txt").write_text(story.message.content)
        found = json.loads(
            dandyroll("detect", "--config", folder, "--format", "json", folder / "reply.txt", check=False).stdout
        )
        assert (found["verdict"], found["key"]) == ("watermarked", mark["key"])
        return [story, *map(marked_choice, others)]
