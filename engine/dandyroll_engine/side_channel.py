"""The side channel: a reply's token ids and log-probabilities, which the plugin sends beside the reply.

Putting them into each chunk is most of what an audit costs vLLM's API server, and some APIs have no place for them.
A request asks for the side channel in a header. Each piece is then one SSE comment, `: dandyroll JSON`, ahead of the
event that ends its choice. A reply that is not streamed has the same comments in front of its JSON.
"""

import msgspec

HEADER = "x-dandyroll-trail"
TOKENS, WITH_PROMPT = "tokens", "tokens, prompt"
"""The header's values: send the tokens, or the prompt's end as well."""

COMMENT = b": dandyroll "

FIRST_PIECE_TOKENS, PIECE_TOKENS = 4, 32
"""How many tokens make a piece due. A stream that is cut loses the tokens since its last piece."""


class Piece(msgspec.Struct, omit_defaults=True, gc=False):
    """The next tokens of one choice. Lists of numbers are packed, four bytes to each, since parsing them costs more."""

    index: int
    tokens: bytes
    logprobs: bytes
    """Each token's log-probability, or NaN where the engine gave none."""
    text: str
    """What the tokens added to the text, before any parser took that apart."""
    ends: bytes
    """The length of the choice's text after each token."""
    prompt_tokens: int | None = None
    """The prompt's length, in the first piece only."""
    prompt: bytes = b""
    """The prompt's end, in the first piece, if it was asked for."""
    closing_tokens: int | None = None
    """In the last piece: how many tokens at the end no text holds, such as the end of text or a stop string."""

    def __post_init__(self) -> None:
        if not len(self.tokens) == len(self.logprobs) == len(self.ends) or len(self.tokens) % 4 or len(self.prompt) % 4:
            raise ValueError("its numbers do not pair off")

    @property
    def count(self) -> int:
        return len(self.tokens) // 4

    def as_comment(self) -> bytes:
        return b"%b%b\n\n" % (COMMENT, msgspec.json.encode(self))
