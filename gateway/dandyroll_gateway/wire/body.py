"""A request's JSON body, split into its top-level fields. What we do not touch stays bytes."""

from collections.abc import Mapping
from typing import Any

import msgspec
from msgspec import Raw

from dandyroll_gateway.wire.errors import ApiError
from dandyroll_gateway.wire.json_scan import Shape, shape_of

# vLLM has about 70 fields, and the longest prompt of token ids has a million items.
MAX_NESTING, MAX_FIELDS, MAX_NAME_BYTES, MAX_VALUES = 128, 256, 256, 2_000_000

PIECE = 256 * 1024
"""The most that is copied, or written to a socket, in one go."""

Fields = dict[str, Raw]
Pieces = list[bytes | memoryview]

decode_fields = msgspec.json.Decoder(Fields).decode
encode = msgspec.json.Encoder().encode

_BOM = b"\xef\xbb\xbf"


class Body(msgspec.Struct, frozen=True):
    fields: Fields
    shape: Shape

    @property
    def estimated_tokens(self) -> int:
        return self.shape.text_bytes // 4


def split_body(data: bytes) -> Body:
    """Of two equal names the last counts, as in vLLM, and only that one is passed on."""
    shape = shape_of(data)
    if shape.depth > MAX_NESTING:
        raise ApiError(400, "too_deeply_nested", f"The body is nested more than {MAX_NESTING} levels deep.")
    if shape.children > MAX_FIELDS or shape.longest_name > MAX_NAME_BYTES:
        message = f"A body may have {MAX_FIELDS} fields, with names of up to {MAX_NAME_BYTES} bytes."
        raise ApiError(400, "too_many_fields", message)
    if shape.values > MAX_VALUES:
        raise ApiError(400, "too_many_values", f"The body holds more than {MAX_VALUES:,} list items and fields.")
    try:
        return Body(decode_fields(memoryview(data)[len(_BOM) * data.startswith(_BOM) :]), shape)
    except msgspec.DecodeError as error:
        raise ApiError(400, "invalid_json", f"The body is not a JSON object: {error}") from None
    except UnicodeDecodeError:
        raise ApiError(400, "invalid_json", "The body is not UTF-8.") from None


def encode_in_pieces(fields: Mapping[str, Any]) -> Pieces:
    """One JSON object. A large field is not copied."""
    large = [name for name, value in fields.items() if type(value) is Raw and len(value) > PIECE]
    if not large:
        return [encode(fields)]
    pieces: Pieces = []
    for name, value in fields.items():
        pieces.append(b"%b%b:" % (b"," if pieces else b"{", encode(name)))
        pieces += in_pieces(value) if name in large else [encode(value)]
    return [*pieces, b"}"]


def in_pieces(data: bytes | memoryview | Raw) -> Pieces:
    view = memoryview(data)
    return [view[start : start + PIECE] for start in range(0, len(view), PIECE)]


def raw(value: Any) -> Raw:
    return Raw(encode(value))
