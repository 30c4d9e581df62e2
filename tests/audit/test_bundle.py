"""From two replicas, through the archive, to a bundle that an outsider checks with the public key alone."""

import asyncio
import base64
import io
import json
import shutil
import subprocess
import sys
import zipfile
from contextlib import ExitStack
from pathlib import Path
from types import SimpleNamespace

import httpx
import pytest

from dandyroll_gateway.audit.bundle import Bundle, BundledFile, BundleError, verify_bundle
from dandyroll_gateway.ledger import signing
from dandyroll_gateway.ledger.records.record import field_of, minute_of
from dandyroll_gateway.ledger.seals import sha256
from dandyroll_gateway.ledger.storage.connection import connect
from dandyroll_gateway.ledger.storage.store import records_key
from dandyroll_harness.calls import many
from dandyroll_harness.gateway import api_token, auditor_token, gateway, write_config
from dandyroll_harness.processes import dandyroll, redis_server, wait_until
from dandyroll_harness.scripted_backend import scripted_backend
from dandyroll_policies.config import token_digest
from tests.audit.tampering import ON_RECORDS, audited, remove_with_records, stored_seals

TENANTS = {name: {"watermark": {"key": f"{name}-1", "scheme": "gumbel"}} for name in ("acme", "globex")}


@pytest.fixture(scope="module")
def served(tmp_path_factory):
    """Each replica has its own folder. The first traffic is archived; the rest, after a key rotation, is in Redis."""
    scratch = tmp_path_factory.mktemp("replicas")
    folders = [scratch / "one", scratch / "two"]
    with ExitStack() as stack:
        redis = stack.enter_context(redis_server(scratch / "redis"))
        client = stack.enter_context(connect(redis.url))
        backend = stack.enter_context(scripted_backend(folders[0] / "keys", "plugin"))

        def configure(every, after):
            for folder in folders:
                archive = {"url": str(scratch / "archive"), "after": after}
                backends = [{"url": backend.url, "watermark": "plugin"}]
                write_config(folder, backends, TENANTS, redis=redis.url, seals={"every": every}, archive=archive)

        def share_key():
            for name in (signing.PUBLIC_FILE, signing.PRIVATE_FILE):
                shutil.copy(folders[0] / "keys" / name, folders[1] / "keys" / f".{name}")
                (folders[1] / "keys" / f".{name}").replace(folders[1] / "keys" / name)

        def send(tenant, count, **fields):
            return asyncio.run(many([replica.url for replica in replicas], count, 4, tenant, **fields))[1]

        configure("0.5s", "1s")
        signing.create_signing_key(folders[0] / "keys")
        share_key()
        replicas = [stack.enter_context(gateway(folder)) for folder in folders]
        archived = send("acme", 40) + send("acme", 4, n=3)
        send("globex", 10)
        wait_until(
            lambda: list((scratch / "archive/acme").rglob("*.parquet")) and not client.keys("dandyroll:r:*"), 120
        )
        receipt = replicas[1].receipt("acme", f"chatcmpl-{archived[-1]}")

        configure("2m", "1d")
        signing.rotate_signing_key(folders[0] / "keys")
        share_key()
        wait_until(lambda: all(replica.logged("the config was reloaded") for replica in replicas))
        recent = send("acme", 30) + send("acme", 6, temperature=0)
        send("globex", 10)
        public = httpx.get(f"{replicas[1].url}/v1/watermark/public-key").raise_for_status().content
        for replica in reversed(replicas):
            replica.stop()
            assert not [line for line in replica.logged() if line["level"] == "error"]

        outside = scratch / "outside"
        outside.mkdir()
        (outside / "key.pem").write_bytes(public)
        dandyroll("audit", "--config", folders[0], "--tenant", "acme", "--bundle", outside / "q1.zip")
        dumps = {key: client.dump(key) for key in client.scan_iter()}
        yield SimpleNamespace(
            folder=folders[0], client=client, dumps=dumps, outside=outside, ids=archived + recent, receipt=receipt
        )


def test_it_verifies_elsewhere_with_the_public_key_alone(served):
    result = dandyroll("verify", "q1.zip", "--public-key", "key.pem", cwd=served.outside)
    assert "Good bundle" in result.stderr and "88 responses" in result.stdout
    outsider = [sys.executable, "-I", Path(__file__).with_name("outsider.py"), "q1.zip", "key.pem"]
    assert subprocess.run(outsider, cwd=served.outside, capture_output=True, text=True).stdout == "88\n"


def test_it_holds_every_record_and_the_policy_but_no_secret_and_no_other_tenant(served):
    bundle = zipfile.ZipFile(served.outside / "q1.zip")
    assert {json.loads(line)["id"] for line in bundle.read("records.jsonl").splitlines()} == set(served.ids)
    assert json.loads(bundle.read("report.json"))["seals"]["unsealed"] == 0
    [policy] = json.loads(bundle.read("policies.json"))
    assert policy["policy"]["watermark"]["key"] == "acme-1"
    seals = [base64.urlsafe_b64decode(token.split(b".")[1] + b"==") for token in bundle.read("seals.jws").split()]
    assert len({json.loads(seal)["writer"] for seal in seals}) == 2
    everything = b"".join([*map(bundle.read, bundle.namelist()), *seals]).decode()
    tokens = [api_token("acme"), auditor_token("acme")]
    key = (served.folder / "keys/acme-1.key").read_text().strip()
    for secret in ("globex", key, "PRIVATE", "redis://", *tokens, *(token_digest(token)[7:] for token in tokens)):
        assert secret not in everything


def test_an_archived_request_has_its_receipt_under_the_replys_id(served):
    assert [record["choice"] for record in served.receipt["records"]] == [0, 1, 2]
    assert served.receipt["usage"]["completion_tokens"] == sum(record["tokens"] for record in served.receipt["records"])


def _lines(change):
    return lambda content: b"".join(change(content.splitlines(keepends=True)))


EDITS = {
    "records.jsonl": [
        (_lines(lambda lines: lines[1:]), "were removed since they were sealed"),
        (_lines(lambda lines: lines + lines[-1:]), "were added since they were sealed"),
        (lambda content: content.replace(b'"status":"bypassed"', b'"status":"marked"'), "does not say what was stored"),
    ],
    "seals.jws": [(_lines(lambda lines: []), "have no seal")],
    "report.json": [
        (lambda content: content.replace(b'"bypassed":6', b'"bypassed":0'), "not what the records add up to")
    ],
}


@pytest.mark.parametrize(("name", "edit", "said"), [(name, *edit) for name, edits in EDITS.items() for edit in edits])
def test_an_edited_bundle_fails_even_under_a_new_manifest(served, name, edit, said):
    original, keys = zipfile.ZipFile(served.outside / "q1.zip"), signing.trusted_keys(served.folder / "keys")
    files = {member: original.read(member) for member in original.namelist()}
    files[name] = edit(files[name])

    def problem():
        with zipfile.ZipFile(file := io.BytesIO(), "w") as edited:
            for member, content in files.items():
                edited.writestr(member, content)
        with pytest.raises(BundleError) as raised:
            verify_bundle(file, keys)
        return str(raised.value)

    assert problem() == f"{name} was changed after the bundle was signed"
    manifest = signing.read_unverified(files["manifest.jws"], Bundle)
    manifest.files[name] = BundledFile(len(files[name]), sha256(files[name]))
    files["manifest.jws"] = signing.sign(manifest, signing.read_signing_key(served.folder / "keys"))
    assert said in problem()


def test_a_cut_bundle_or_another_key_exits_with_4(served, tmp_path):
    signing.create_signing_key(tmp_path)
    (tmp_path / "cut.zip").write_bytes((served.outside / "q1.zip").read_bytes()[:-50])
    for bundle, key in (
        (served.outside / "q1.zip", tmp_path / "signing.pub"),
        (tmp_path / "cut.zip", served.outside / "key.pem"),
    ):
        result = dandyroll("verify", bundle, "--public-key", key, check=False)
        assert result.returncode == 4 and result.stderr.startswith("Bad bundle") and not result.stdout


@pytest.mark.parametrize("deed", ["a status changed", "a copy added", "a minute removed", "a writer's newest seals"])
def test_tampering_after_real_traffic_is_caught_and_goes_into_the_bundle(served, deed, tmp_path):
    client = served.client
    try:
        if deed in ON_RECORDS:
            kind, act = ON_RECORDS[deed]
            field = field_of(served.ids[-1], 0)
            act(client, key := records_key("acme", minute_of(field)), field, client.hget(key, field))
        else:
            kind, seals = "seals_removed", stored_seals(client)
            remove_with_records(client, [seal for seal in seals if seal.writer == seals[0].writer])
        status, report = audited(served.folder)
        assert status == 4 and kind in {found["kind"] for found in report["tampering"]}
        if deed == "a minute removed":
            assert (
                dandyroll("audit", "--config", served.folder, "--bundle", tmp_path / "q1.zip", check=False).returncode
                == 4
            )
            result = dandyroll("verify", tmp_path / "q1.zip", "--public-key", served.outside / "key.pem", check=False)
            assert result.returncode == 4 and "records removed" in result.stdout
    finally:
        client.flushall()
        for key, dump in served.dumps.items():
            client.restore(key, 0, dump)
