"""The trail: a reply's token ids and log-probabilities, which the plugin sends beside the reply and not in it.

Putting them into each chunk is most of what an audit costs vLLM's API server, and some APIs have no place for them.
A request asks for the trail in a header. Each piece is then one SSE comment, `: dandyroll JSON`, ahead of the
event that ends its choice. A reply that is not streamed has the same comments in front of its JSON.
"""

import msgspec

HEADER = "x-dandyroll-trail"
TOKENS, WITH_PROMPT = "tokens", "tokens, prompt"
"""The header's values."""

COMMENT = b": dandyroll "


class Piece(msgspec.Struct, omit_defaults=True, gc=False):
    """The next tokens of one choice."""

    index: int
    tokens: list[int]
    logprobs: list[float | None]
    texts: list[str]
    """What each token added to the text, before any parser took that apart."""
    prompt_tokens: int | None = None
    """In the first piece."""
    prompt: list[int] | None = None
    """The prompt's end, in the first piece, if it was asked for."""
    closing_tokens: int | None = None
    """In the last piece: how many tokens at the end no text holds, such as the end of text or a stop string."""

    def as_comment(self) -> bytes:
        return b"%b%b\n\n" % (COMMENT, msgspec.json.encode(self))
