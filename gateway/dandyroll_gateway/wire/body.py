"""A request's JSON body, split into its top-level fields. What we do not touch stays bytes."""

import msgspec

from dandyroll_engine.jit import compiled
from dandyroll_gateway.wire.errors import ApiError

MAX_NESTING = 128

Fields = dict[str, msgspec.Raw]

_decode_fields = msgspec.json.Decoder(Fields).decode
_QUOTE, _BACKSLASH, _OPENERS, _CLOSERS = ord('"'), ord("\\"), tuple(b"[{"), tuple(b"]}")


def split_fields(body: bytes) -> Fields:
    """Of two equal keys the last counts, as in vLLM, and only that one is passed on."""
    if nesting(body) > MAX_NESTING:
        raise ApiError(400, "too_deeply_nested", f"The body is nested more than {MAX_NESTING} levels deep.")
    try:
        return _decode_fields(body.removeprefix(b"\xef\xbb\xbf"))
    except msgspec.DecodeError as error:
        raise ApiError(400, "invalid_json", f"The body is not a JSON object: {error}") from None
    except UnicodeDecodeError:
        raise ApiError(400, "invalid_json", "The body is not UTF-8.") from None


@compiled
def nesting(json: bytes) -> int:
    depth = deepest = 0
    in_string = escaped = False
    for byte in json:
        if escaped:
            escaped = False
        elif byte == _QUOTE:
            in_string = not in_string
        elif in_string:
            escaped = byte == _BACKSLASH
        elif byte in _OPENERS:
            depth += 1
            deepest = max(deepest, depth)
        elif byte in _CLOSERS:
            depth -= 1
    return deepest
