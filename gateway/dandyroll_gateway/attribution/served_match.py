"""Look a text up among a tenant's fingerprints. A match is a fact about the ledger, not a watermark."""

import itertools
from collections.abc import Callable, Sequence
from datetime import UTC, datetime
from functools import cache, partial
from typing import Any, NamedTuple

from dandyroll_engine.detect import DetectionError
from dandyroll_engine.detect.tokens import Content, Tokens, load_tokenizer, token_array
from dandyroll_engine.normalization.characters import places_of_words, words_of
from dandyroll_gateway.attribution.catalogue import Catalogue
from dandyroll_gateway.attribution.result import Match
from dandyroll_gateway.ledger.records.record import request_id_of, time_of
from dandyroll_gateway.ledger.records.selection import Selection
from dandyroll_gateway.ledger.storage import fingerprints
from dandyroll_gateway.ledger.storage.connection import Client

MOST_MATCHES = 100
_VERSIONS = 1, 2


class _Units(NamedTuple):
    """A text as one version of the fingerprints sees it: as tokens in version 1, and as words in version 2."""

    units: Any
    block: int
    digests: Callable[..., list[bytes]]
    characters: Callable[[list[tuple[int, int]]], Sequence[tuple[int | None, int | None]]]
    """Gives the places in the text of stretches of units."""


def has_fingerprints(client: Client, tenant: str) -> bool:
    return any(fingerprints.in_use(client, tenant, version) for version in _VERSIONS)


def find_matches(
    client: Client, catalogue: Catalogue, tenants: list[str], content: Content, selection: Selection
) -> tuple[list[Match], list[str]]:
    """Return the matches, predictable ones last, and the reasons why any fingerprints could not be tried."""
    matches, problems, units_of = list[Match](), [], cache(partial(_units, content))
    for tenant, version in itertools.product(tenants, _VERSIONS):
        needs_tokenizer = isinstance(content, str) == (version == 1)
        in_use = fingerprints.in_use(client, tenant, version)
        kinds = {(key_id, (catalogue.tokenizer or name) if needs_tokenizer else "") for key_id, name in in_use}
        for key_id, tokenizer in kinds:
            try:
                if key_id not in catalogue.keys:
                    raise DetectionError(f"served match needs {key_id}.key, which is not there")
                matches += _matches(client, tenant, catalogue.keys[key_id], units_of(version, tokenizer), selection)
            except DetectionError as error:
                problems.append(str(error))
    matches.sort(key=lambda match: (match.predictable, -match.tokens, match.time))
    return matches[:MOST_MATCHES], problems


def _units(content: Content, version: int, tokenizer: str) -> _Units:
    if version == 1:
        tokens = Tokens(content, tokenizer)
        return _Units(tokens.ids, fingerprints.BLOCK_TOKENS, fingerprints.token_digests, tokens.characters)
    block, digests = fingerprints.BLOCK_WORDS, fingerprints.word_digests
    if isinstance(content, str):
        words = words_of(content)
        return _Units(words, block, digests, partial(places_of_words, content, words))
    ids, loaded = token_array(content), load_tokenizer(tokenizer)
    words = words_of(loaded.decode(ids[ids < loaded.full_size].tolist()))
    return _Units(words, block, digests, lambda bounds: [(None, None)] * len(bounds))


def _matches(client: Client, tenant: str, secret: int, text: _Units, selection: Selection) -> list[Match]:
    starts = range(len(text.units) - text.block, -1, -1)  # backwards, so that a repeated block keeps its first place
    places = dict(zip(text.digests(secret, tenant, text.units, starts), starts, strict=True))
    matches, bounds = [], []
    for field, stored in fingerprints.find(client, tenant, places, selection.since, selection.until, MOST_MATCHES):
        blocks = zip(stored.digests, stored.centinats, strict=True)
        matched = {places[digest]: centinats for digest, centinats in blocks if digest in places}
        covered = {position for start in matched for position in range(start, start + text.block)}
        if (length := len(covered)) >= fingerprints.LEAST_BLOCKS * text.block:
            nats = sum(matched.values()) / 100 * length / (text.block * len(matched))  # in a loop, blocks overlap
            choice, time = int.from_bytes(field[16:]), datetime.fromtimestamp(time_of(field), UTC)
            words, tokens = length if stored.version > 1 else None, max(length, int(length * stored.tokens_a_word))
            matches.append(Match(request_id_of(field), choice, tenant, time, words, tokens, round(nats, 2)))
            bounds.append((min(covered), max(covered) + 1))
    for match, (start, end) in zip(matches, text.characters(bounds) if bounds else (), strict=True):
        match.start, match.end = start, end
    return matches
