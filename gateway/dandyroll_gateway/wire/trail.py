"""The pieces of the plugin's trail, put together for each choice."""

from dataclasses import dataclass, field

import msgspec

from dandyroll_engine.trail import COMMENT, Piece
from dandyroll_gateway.wire.sse import END

_decode = msgspec.json.Decoder(Piece).decode


@dataclass
class Trail:
    choices: dict[int, Piece] = field(default_factory=dict)

    def add(self, comment: bytes | memoryview) -> None:
        piece = _decode(comment[len(COMMENT) :])
        if (whole := self.choices.setdefault(piece.index, piece)) is not piece:
            whole.tokens += piece.tokens
            whole.logprobs += piece.logprobs
            whole.texts += piece.texts
            whole.closing_tokens = piece.closing_tokens

    def taken_from(self, body: bytes) -> bytes:
        """A reply that is not streamed, without the comments in front of it."""
        start = 0
        while body.startswith(COMMENT, start) and (end := body.find(END, start)) > 0:
            self.add(memoryview(body)[start:end])
            start = end + len(END)
        return body[start:]

    @property
    def prompt_tokens(self) -> int:
        return next((whole.prompt_tokens for whole in self.choices.values() if whole.prompt_tokens is not None), -1)

    @property
    def completion_tokens(self) -> int | None:
        """None until every choice has ended."""
        choices = self.choices.values()
        return (
            sum(len(whole.tokens) for whole in choices)
            if all(whole.closing_tokens is not None for whole in choices)
            else None
        )
