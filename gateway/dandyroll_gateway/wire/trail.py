"""The pieces of the plugin's trail, put together for each choice."""

import msgspec

from dandyroll_engine.trail import COMMENT, Piece
from dandyroll_gateway.wire.sse import END

_decode = msgspec.json.Decoder(Piece).decode


class Trail:
    def __init__(self) -> None:
        self._pieces: dict[int, list[Piece]] = {}

    def add(self, comment: bytes | memoryview) -> None:
        piece = _decode(comment[len(COMMENT) :])
        self._pieces.setdefault(piece.index, []).append(piece)

    def taken_from(self, body: bytes) -> bytes:
        """A reply that is not streamed, without the comments in front of it."""
        start = 0
        while body.startswith(COMMENT, start) and (end := body.find(b"\n", start)) > 0:
            self.add(memoryview(body)[start:end])
            start = end + len(END)
        return body[start:]

    def take(self) -> list[Piece]:
        """One for each choice, with all that has come of it."""
        choices, self._pieces = self._pieces.values(), {}
        return [_joined(pieces) if len(pieces) > 1 else pieces[0] for pieces in choices]


def _joined(pieces: list[Piece]) -> Piece:
    return msgspec.structs.replace(
        pieces[0],
        tokens=b"".join([piece.tokens for piece in pieces]),
        logprobs=b"".join([piece.logprobs for piece in pieces]),
        text="".join([piece.text for piece in pieces]),
        ends=b"".join([piece.ends for piece in pieces]),
        closing_tokens=pieces[-1].closing_tokens,
    )
