"""Each key is committed to before it marks anything, once, and every bundle has the commitment."""

import shutil
import time

import pytest

from dandyroll_engine.keys import commitment_of
from dandyroll_engine.watermark import Watermark
from dandyroll_gateway.audit.bundle import public_keys, verify_bundle
from dandyroll_gateway.ledger import signing
from dandyroll_gateway.ledger.storage import store
from dandyroll_gateway.ledger.storage.key_history import COMMITMENTS, Commitment, commit_keys, read_commitments
from dandyroll_harness.commands import invoke
from dandyroll_harness.gateway import gateway, write_tenant
from dandyroll_harness.processes import free_port, wait_until
from dandyroll_harness.traffic import sealing_folder
from dandyroll_policies.config import load_config


@pytest.fixture
def folder(tmp_path, redis_url):
    return sealing_folder(tmp_path / "config", redis_url)


def committed(folder, client):
    """By key id."""
    tokens, trusted = read_commitments(client), signing.trusted_keys(folder / "keys")
    values = {name: commitment_of(name, secret) for name, secret in load_config(folder).keys.items()}
    return {
        name: signing.read_verified(tokens[value], Commitment, trusted)
        for name, value in values.items()
        if value in tokens
    }


def test_a_key_that_has_served_says_so_and_a_bundle_has_every_commitment(folder, client, redis_url, tmp_path):
    client.zadd(store.FIRST_SERVED, {store.served_member("acme", "m", "t", Watermark(key="acme-1")): 1})
    commit_keys(load_config(folder), redis_url)
    found = committed(folder, client)
    assert {name: one.after_first_use for name, one in found.items()} == {"acme-1": True, "globex-1": False}
    invoke("audit", "--config", folder, "--tenant", "acme", "--bundle", tmp_path / "all.zip")
    with (tmp_path / "all.zip").open("rb") as file:
        assert set(verify_bundle(file, public_keys(file)).commitments) == set(found.values())


@pytest.mark.parametrize("fate", ["Redis is emptied", "the state is lost", "it is backdated", "the key is distrusted"])
def test_a_commitment_keeps_its_date(folder, client, redis_url, monkeypatch, fate):
    commit_keys(config := load_config(folder), redis_url)
    first, true_time = committed(folder, client), time.time
    monkeypatch.setattr(time, "time", lambda: true_time() + 1000)
    if fate == "Redis is emptied":
        client.flushall()
    elif fate == "the state is lost":
        shutil.rmtree(folder / "state")
    elif fate == "it is backdated":
        client.hset(COMMITMENTS, value := first["acme-1"].value, signing.sign(Commitment(value, 1, False), None))
    else:
        signing.rotate_signing_key(folder / "keys")
        (folder / "keys/signing.pub").unlink()
    commit_keys(config, redis_url)
    assert committed(folder, client) == first


def test_without_redis_it_waits_in_the_state_folder_and_claims_no_more_than_is_known(folder, client, redis_url):
    commit_keys(config := load_config(folder), f"redis://127.0.0.1:{free_port()}")
    commit_keys(config, redis_url)
    assert [one.after_first_use for one in committed(folder, client).values()] == [True, True]


@pytest.mark.slow
def test_a_gateway_commits_before_it_is_ready_and_before_it_adopts_a_new_key(tmp_path, client, redis_url):
    folder = sealing_folder(tmp_path, redis_url, seals={"every": "4m"})
    with gateway(folder) as running:
        assert committed(folder, client).keys() == {"acme-1", "globex-1"}
        write_tenant(folder, "acme", watermark={"key": "acme-2"})
        wait_until(lambda: running.logged("the config was reloaded"))
        assert not committed(folder, client)["acme-2"].after_first_use
