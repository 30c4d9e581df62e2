"""Checks a bundle as docs/seals.md describes it, with nothing of Dandyroll's: python outsider.py BUNDLE PUBLIC_KEYS"""

import base64
import hashlib
import json
import struct
import sys
import zipfile
from collections import Counter, defaultdict
from pathlib import Path

from cryptography.hazmat.primitives.serialization import load_pem_public_key

STATUSES = ["marked", "weak", "missing", "bypassed", "off", "unchecked"]
END = b"-----END PUBLIC KEY-----"


def sha256(data):
    return hashlib.sha256(data).hexdigest()


def check(path, pem):
    keys = [load_pem_public_key(block + END) for block in pem.split(END)[:-1]]
    keys = {sha256(key.public_bytes_raw())[:16]: key for key in keys}

    def signed(token, kind):
        header, payload, signature = (base64.urlsafe_b64decode(part + b"==") for part in token.split(b"."))
        assert json.loads(header)["typ"] == kind
        keys[json.loads(header)["kid"]].verify(signature, token.rpartition(b".")[0])
        return json.loads(payload)

    bundle = zipfile.ZipFile(path)
    manifest = signed(bundle.read("manifest.jws"), "dandyroll-bundle")
    assert sorted(bundle.namelist()) == sorted(["manifest.jws", *manifest["files"]])
    assert all(sha256(bundle.read(name)) == file["sha256"] for name, file in manifest["files"].items())

    leaves, statuses = defaultdict(list), Counter()
    for line in map(json.loads, bundle.read("records.jsonl").splitlines()):
        stored = base64.b64decode(line["stored"])
        assert (line["id"], line["status"]) == ("req_" + stored[:16].hex(), STATUSES[stored[19]])
        writer, number = struct.unpack_from("<QI", stored, 249) if stored[18] > 1 else (0, 0)
        minute = int.from_bytes(stored[:8]) // 60_000
        leaves[line["tenant"], f"{writer:016x}", number, minute].append(hashlib.sha256(stored).digest())
        statuses[line["status"]] += 1

    links = {}
    for token in bundle.read("seals.jws").split():
        seal = signed(token, "dandyroll-seal")
        chain = seal["tenant"], seal["writer"]
        assert seal["previous"] == links.get((*chain, seal["number"] - 1), seal["previous"])
        links[*chain, seal["number"]] = sha256(token)
        for part in seal["parts"]:
            if manifest["first_minute"] <= part["minute"] < manifest["end_minute"]:
                assert (
                    sha256(b"".join(sorted(leaves.pop((*chain, seal["number"], part["minute"]), [])))) == part["sha256"]
                )

    report = json.loads(bundle.read("report.json"))
    assert sum(map(len, leaves.values())) == report["seals"]["unsealed"]
    assert statuses == Counter(report["total"]["statuses"])
    return statuses.total()


if __name__ == "__main__":
    print(check(sys.argv[1], Path(sys.argv[2]).read_bytes()))
