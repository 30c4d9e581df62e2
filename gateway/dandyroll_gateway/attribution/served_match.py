"""Look a text up among a tenant's fingerprints. A match is a fact about the ledger, not a watermark."""

from collections.abc import Callable
from datetime import UTC, datetime
from functools import cache
from typing import NamedTuple

from dandyroll_engine.detect import DetectionError
from dandyroll_engine.detect.tokens import Content, Tokens, load_tokenizer, token_array
from dandyroll_engine.normalization.characters import places_of_words, words_of
from dandyroll_gateway.attribution.catalogue import Catalogue
from dandyroll_gateway.attribution.result import Match
from dandyroll_gateway.ledger import fingerprints
from dandyroll_gateway.ledger.connection import Client
from dandyroll_gateway.ledger.fingerprints import BLOCK_TOKENS, BLOCK_WORDS, LEAST_BLOCKS
from dandyroll_gateway.ledger.record import request_id_of, time_of
from dandyroll_gateway.ledger.selection import Selection

MOST_MATCHES = 100


class _Cut(NamedTuple):
    """A text in the units of one version of the fingerprints."""

    block: int
    digests: Callable[[int, str], dict[bytes, int]]
    """Given a secret and a tenant, the digest of each block, with the first place where that block starts."""
    characters: Callable[[list[tuple[int, int]]], list[tuple[int, int]] | list[tuple[None, None]]]


def has_fingerprints(client: Client, tenant: str) -> bool:
    return any(fingerprints.in_use(client, tenant, version) for version in (1, 2))


def find_matches(
    client: Client, catalogue: Catalogue, tenants: list[str], content: Content, selection: Selection
) -> tuple[list[Match], list[str]]:
    """Return the matches, predictable ones last, and the reasons why any fingerprints could not be tried."""

    @cache
    def cut(version: int, tokenizer: str) -> _Cut:
        return _in_tokens(content, tokenizer) if version == 1 else _in_words(content, tokenizer)

    matches, problems = [], []
    for tenant in tenants:
        for version in (1, 2):
            needs_tokenizer = isinstance(content, str) == (version == 1)
            in_use = fingerprints.in_use(client, tenant, version)
            for key_id, tokenizer in {(key, (catalogue.tokenizer or name) * needs_tokenizer) for key, name in in_use}:
                try:
                    if key_id not in catalogue.keys:
                        raise DetectionError(f"served match needs {key_id}.key, which is not there")
                    matches += _matches(client, tenant, catalogue.keys[key_id], cut(version, tokenizer), selection)
                except DetectionError as error:
                    problems.append(str(error))
    matches.sort(key=lambda match: (match.predictable, -match.tokens, match.time))
    return matches[:MOST_MATCHES], problems


def _in_tokens(content: Content, tokenizer: str) -> _Cut:
    tokens = Tokens(content, tokenizer)
    starts = range(len(tokens.ids) - BLOCK_TOKENS, -1, -1)

    def digests(secret: int, tenant: str) -> dict[bytes, int]:
        return dict(zip(fingerprints.token_digests(secret, tenant, tokens.ids, starts), starts, strict=True))

    return _Cut(BLOCK_TOKENS, digests, tokens.characters)


def _in_words(content: Content, tokenizer: str) -> _Cut:
    if isinstance(content, str):
        words = words_of(content)
    else:
        ids, loaded = token_array(content), load_tokenizer(tokenizer)
        words = words_of(loaded.decode(ids[ids < loaded.full_size].tolist()))
    starts = range(len(words) - BLOCK_WORDS, -1, -1)

    def digests(secret: int, tenant: str) -> dict[bytes, int]:
        return dict(zip(fingerprints.word_digests(secret, tenant, words, starts), starts, strict=True))

    def characters(bounds: list[tuple[int, int]]) -> list[tuple[int, int]] | list[tuple[None, None]]:
        return places_of_words(content, words, bounds) if isinstance(content, str) else [(None, None)] * len(bounds)

    return _Cut(BLOCK_WORDS, digests, characters)


def _matches(client: Client, tenant: str, secret: int, cut: _Cut, selection: Selection) -> list[Match]:
    places = cut.digests(secret, tenant)
    matches, bounds = [], []
    for field, stored in fingerprints.find(client, tenant, places, selection.since, selection.until, MOST_MATCHES):
        blocks = zip(stored.digests, stored.centinats, strict=True)
        matched = {places[digest]: centinats for digest, centinats in blocks if digest in places}
        covered = {position for start in matched for position in range(start, start + cut.block)}
        if (length := len(covered)) >= LEAST_BLOCKS * cut.block:
            nats = sum(matched.values()) / 100 * length / (cut.block * len(matched))  # in a loop, blocks overlap
            served = (
                request_id_of(field),
                int.from_bytes(field[16:]),
                tenant,
                datetime.fromtimestamp(time_of(field), UTC),
            )
            words, tokens = length if stored.version > 1 else None, max(length, int(length * stored.tokens_a_word))
            matches.append(Match(*served, words, tokens, round(nats, 2), None, None))
            bounds.append((min(covered), max(covered) + 1))
    for match, (start, end) in zip(matches, cut.characters(bounds) if bounds else (), strict=True):
        match.start, match.end = start, end
    return matches
