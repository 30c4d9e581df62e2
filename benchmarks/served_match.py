"""How often a passage of 50 words from a copy is matched to the request that it was served in, in a real Redis.

python -m benchmarks.served_match [--answers 200]
"""

import argparse
import random
import re
import tempfile
from pathlib import Path

import numpy as np

from benchmarks.detect_copying import CHAT_COPIES, CODE_COPIES
from benchmarks.detect_corpus import LARGE, chat_answers, python_answers
from dandyroll_gateway.attribution.catalogue import Catalogue
from dandyroll_gateway.attribution.served_match import find_matches
from dandyroll_gateway.ledger.records.record import field_of, new_request_id
from dandyroll_gateway.ledger.records.selection import EVERYTHING
from dandyroll_gateway.ledger.storage.connection import connect
from dandyroll_gateway.ledger.storage.fingerprints import fingerprint_words, write_commands
from dandyroll_gateway.ledger.storage.store import execute_writes
from dandyroll_harness.gateway import ensure_key, write_config
from dandyroll_harness.processes import redis_server
from dandyroll_policies.config import load_config


def passage(text):
    """None where the copy is too short."""
    words = [word.span() for word in re.finditer(r"\S*\w\S*", text)]
    first = random.Random(text).randrange(len(words) - 49) if len(words) >= 50 else None
    return None if first is None else text[words[first][0] : words[first + 49][1]]


def serve(client, config, answer):
    request = new_request_id()
    packed = fingerprint_words(config, "acme", answer["text"], np.array(answer["logprobs"]), LARGE)
    execute_writes(client, write_commands("acme", field_of(request, 0), packed) if packed else [])
    return request


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--answers", type=int, default=200)
    count = parser.parse_args().answers
    print("| Copy | Passages | Matched |\n|---|--:|--:|")
    with tempfile.TemporaryDirectory() as name, redis_server(Path(name)) as redis, connect(redis.url) as client:
        ensure_key(Path(name), "acme-1")
        config = load_config(write_config(Path(name), [], {"acme": {"watermark": "off", "served_match": True}}))
        catalogue = Catalogue(config.folder, config.keys, [])
        for kind, answers, copies in ("Chat", chat_answers, CHAT_COPIES), ("Python", python_answers, CODE_COPIES):
            served = {serve(client, config, answer): answer["text"] for answer in answers(count)}
            for label, copy in copies.items():
                passages = {request: part for request, text in served.items() if (part := passage(copy(text)))}
                matched = [
                    request
                    in {match.request for match in find_matches(client, catalogue, ["acme"], part, EVERYTHING)[0]}
                    for request, part in passages.items()
                ]
                print(f"| {kind}: {label} | {len(matched)} | {np.mean(matched):.1%} |", flush=True)


if __name__ == "__main__":
    main()
