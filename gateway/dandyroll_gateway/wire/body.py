"""A request's JSON body: measured in one compiled pass, then split into its top-level fields, which stay bytes."""

import re
from typing import Any

import msgspec
import numpy as np
from msgspec import Raw
from numpy.typing import NDArray

from dandyroll_engine.arrays import Ints
from dandyroll_engine.jit import compiled, inlined
from dandyroll_gateway.wire.errors import ApiError

# vLLM has about 70 fields, and the longest prompt of token ids has a million items.
MAX_NESTING, MAX_FIELDS, MAX_NAME_BYTES, MAX_VALUES, MAX_UUIDS = 128, 256, 256, 2_000_000, 10_000

PIECE = 256 * 1024
"""The most that is copied, or written to a socket, in one go."""
MEDIA_RUN = 4096
"""A longer run of base64 is a picture or a sound, and takes about as many tokens as this much text."""
NULL = Raw(b"null")

Json = dict[str, Any]
Fields = dict[str, Raw]
"""A JSON object whose values have not been parsed."""
Pieces = list[bytes | memoryview]
u8 = np.uint8
Bytes = NDArray[u8]

decode_fields = msgspec.json.Decoder(Fields).decode
decode_items = msgspec.json.Decoder(list[Raw] | None).decode
encode = msgspec.json.Encoder().encode

_BOM = b"\xef\xbb\xbf"
_QUOTE, _BACKSLASH, _SLASH, _COMMA, _COLON, _PLUS, _EQUALS, _LETTER_A = b'"\\/,:+=a'
_OPENERS, _CLOSERS = tuple(b"[{"), tuple(b"]}")
_BLOCK = 128
_UUID = np.frombuffer(b"uuid", np.uint8)
_UUID_ESCAPED = np.frombuffer(rb"\u0075\u0075\u0069\u0064", np.uint8).reshape(4, 6)
_CONTENT_PART_DEPTHS = range(3, 6)  # a tool call's arguments lie deeper
_STRING_OR_NULL = re.compile(rb'\s*(?:(")|null)')
_NOWHERE = np.empty((0, 2), np.int64)


class Shape(msgspec.Struct, frozen=True, gc=False):
    """The measurements of a JSON text."""

    depth: int
    values: int
    """List items and fields at any depth. An empty list or object counts as if it held one."""
    children: int
    """Items or fields of the outermost value."""
    longest_name: int
    """The longest field name of the outermost object, in bytes."""
    text_bytes: int
    """The size, with each picture or sound counted as MEDIA_RUN bytes."""
    uuids: int
    """Members named `uuid`, in any spelling."""


class Body(msgspec.Struct, frozen=True):
    fields: Fields
    shape: Shape
    ignored: tuple[str, ...] = ()
    """What a translation to another API left out, by name."""


def split_body(data: bytes, max_values: int = MAX_VALUES) -> Body:
    """Check a body against the limits and split it. Of two equal names only the last is kept, as in vLLM."""
    shape = shape_of(data)
    if shape.depth > MAX_NESTING:
        raise ApiError(400, "too_deeply_nested", f"The body is nested more than {MAX_NESTING} levels deep.")
    if shape.children > MAX_FIELDS or shape.longest_name > MAX_NAME_BYTES:
        message = f"A body may have {MAX_FIELDS} fields, with names of up to {MAX_NAME_BYTES} bytes."
        raise ApiError(400, "too_many_fields", message)
    if shape.values > max_values:
        raise ApiError(400, "too_many_values", f"The body holds more than {max_values:,} list items and fields.")
    try:
        return Body(decode_fields(memoryview(data)[len(_BOM) * data.startswith(_BOM) :]), shape)
    except msgspec.DecodeError as error:
        raise ApiError(400, "invalid_json", f"The body is not a JSON object: {error}") from None
    except UnicodeDecodeError:
        raise ApiError(400, "invalid_json", "The body is not UTF-8.") from None


def encode_in_pieces(fields: Json) -> Pieces:
    """Encode the fields as one JSON object, without copying a large field."""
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


def shape_of(json: bytes | memoryview | Raw) -> Shape:
    return Shape(*_scan(np.frombuffer(json, np.uint8), _NOWHERE))


def with_prefixed_uuids(prompt: Raw, prefix: str) -> Raw:
    """Put `prefix` in front of the `uuid` of each content part."""
    places, view = np.empty((MAX_UUIDS, 2), np.int64), memoryview(prompt)
    if (count := Shape(*_scan(np.frombuffer(prompt, np.uint8), places)).uuids) > MAX_UUIDS:
        raise ApiError(400, "too_many_values", f"A prompt may hold {MAX_UUIDS:,} fields named `uuid`.")
    pieces, done = Pieces(), 0
    for offset in (offset for depth, offset in places[:count].tolist() if depth in _CONTENT_PART_DEPTHS):
        if not (value := _STRING_OR_NULL.match(view, offset)):
            raise ApiError(400, "invalid_value", "The `uuid` of a content part must be a string.")
        if value[1]:
            pieces += *in_pieces(view[done : value.end()]), prefix.encode()
            done = value.end()
    result = bytearray()
    for piece in pieces + in_pieces(view[done:]):  # between them, this thread lets the event loop run
        result += piece
    return Raw(result)


@compiled
def _scan(json: Bytes, uuid_places: Ints) -> tuple[int, int, int, int, int, int]:
    """Return the fields of a Shape, and note the depth of each `uuid` and the offset of its value while they fit."""
    depth = deepest = values = children = longest_name = media = uuids = 0
    position = string_start = string_end = 0
    while position < len(json):
        byte = json[position]
        position += 1
        if byte == _QUOTE:
            string_start = position
            string_end, surplus = _string_end(json, position)
            position, media = string_end + 1, media + surplus
        elif byte == _COLON:
            if depth == 1:
                longest_name = max(longest_name, string_end - string_start)
            if _spells_uuid(json, string_start, string_end):
                if uuids < len(uuid_places):
                    uuid_places[uuids, 0], uuid_places[uuids, 1] = depth, position
                uuids += 1
        elif byte == _COMMA or byte in _OPENERS:
            depth += byte != _COMMA
            deepest, values, children = max(deepest, depth), values + 1, children + (depth == 1)
        elif byte in _CLOSERS:
            depth -= 1
    return deepest, values, children, longest_name, len(json) - media, uuids


@compiled
def _string_end(json: Bytes, start: int) -> tuple[int, int]:
    """Find a string's closing quote. Also returns the bytes by which its runs of base64 exceed MEDIA_RUN, roughly."""
    position, run, surplus = start, 0, 0
    while position < len(json):
        end = min(position + _BLOCK, len(json))
        may_end, is_base64 = _look_at(json[position - 2 : end]) if position > start else (True, False)
        for place in range(position, end if may_end else 0):
            if json[place] == _QUOTE and not _is_escaped(json, place):
                return place, surplus
        run = (run + end - position) * is_base64
        position, surplus = end, surplus + (end - position) * (run > MEDIA_RUN)
    return position, surplus


@inlined
def _look_at(block: Bytes) -> tuple[bool, bool]:
    """Return whether a string may end in this block, and whether it is all base64. The first two bytes are context."""
    may_end, is_base64 = False, True
    for index in range(len(block) - 2):  # it has no branch, so it vectorises
        earlier, before, byte = block[index], block[index + 1], block[index + 2]
        may_end |= (byte == _QUOTE) & ((before != _BACKSLASH) | (earlier == _BACKSLASH))
        letter = u8(u8(byte | 32) - _LETTER_A) < 26
        sign = (u8(byte - _SLASH) <= 10) | (byte == _PLUS) | (byte == _EQUALS)  # the digits follow the slash
        is_base64 &= (letter | sign | (byte == _BACKSLASH)) & ((before != _BACKSLASH) | (byte == _SLASH))
    return may_end, is_base64


@inlined
def _is_escaped(json: Bytes, place: int) -> bool:
    first = place
    while json[first - 1] == _BACKSLASH:  # the opening quote ends this
        first -= 1
    return (place - first) % 2 == 1


@compiled
def _spells_uuid(json: Bytes, position: int, end: int) -> bool:
    for index in range(len(_UUID)):
        if position < end and json[position] == _UUID[index]:
            position += 1
            continue
        for byte in _UUID_ESCAPED[index]:
            if position >= end or json[position] != byte:
                return False
            position += 1
    return position == end
