"""The commands that change a config, and a config that lives in git."""

import json
import random
import re
import subprocess
from datetime import UTC, datetime
from pathlib import Path

import jsonschema
import pytest

from dandyroll_harness.commands import invoke
from dandyroll_harness.gateway import write_config
from dandyroll_policies.config import ConfigWatcher, load_config, policy_changes
from dandyroll_policies.files import ConfigError, parse_yaml

POLICIES = Path(__file__).parents[2] / "policies"
PLUGIN = [{"url": "http://engine.invalid", "watermark": "plugin"}]


def run(folder, line, check=True):
    return invoke(*line.split(), "--config", folder, check=check)


def git(folder, *arguments):
    command = ["git", "-c", "user.name=Test", "-c", "user.email=test@example.com", *arguments]
    return subprocess.run(command, cwd=folder, check=True, capture_output=True, text=True).stdout


def clone(folder):
    git(folder, "init")
    git(folder, "add", "-A")
    git(folder, "commit", "-m", "Config")
    git(folder, "clone", ".", target := folder.with_name("clone"))
    return target


def append(path, text):
    path.write_text(path.read_text() + text)


@pytest.fixture
def folder(tmp_path):
    invoke("init", tmp_path / "cfg", "--plugin")
    return tmp_path / "cfg"


def test_git_takes_no_secret_and_the_clone_can_be_checked_and_changed(folder):
    for line in ("tenants add news", "keys rotate acme", "keys rotate-signing", "keys list"):
        run(folder, line)
    append(folder / "dandyroll.yaml", "    api_key_file: backend.secret\n")
    append(folder / "tenants/news.yaml", "pseudonyms: true\nserved_match: true\n")
    (folder / "backend.secret").write_text("sesame")
    copy = clone(folder)
    assert "git does not ignore" not in run(folder, "check --offline").stdout
    assert git(copy, "ls-files").split() == [
        ".gitignore", "dandyroll.yaml", "keys.yaml", "keys/signing.pub", "schemas/dandyroll.json",
        "schemas/keys.json", "schemas/tenant.json", "tenants/acme.yaml", "tenants/news.yaml",
    ]  # fmt: skip

    assert "absent, as in a clone" in run(copy, "check --offline").stdout
    assert "news" in run(copy, "tenants list").stdout
    token = run(copy, "token --tenant news --name cms").stdout.strip()
    assert load_config(copy, need="policies").caller(token).name == "news"
    assert "acme-3" in run(copy, "keys rotate acme").stdout
    assert "a new value needs a new id" in run(copy, "keys new news-1", check=False).stderr
    with pytest.raises(ConfigError, match=r"news-1\.key"):
        load_config(copy)
    append(copy / "tenants/news.yaml", "previous_keys: [nwes-1]\n")
    assert "nwes-1" in run(copy, "check --offline", check=False).stderr


def test_an_older_config_is_told_of_its_secrets_in_git_and_its_clone_passes(tmp_path):
    folder = write_config(
        tmp_path / "cfg", PLUGIN, {"acme": {"watermark": {"key": "a"}}}, redis="redis://:pw@r.invalid"
    )
    git(folder, "init")
    assert re.findall(r"(\S+) holds a secret", run(folder, "check --offline").stdout) == [
        f"{folder}/dandyroll.yaml",
        f"{folder}/keys/a.key",
    ]
    (folder / ".gitignore").write_text("keys/")
    copy = clone(folder)
    for line in ("check --offline", "tenants add news", "check --offline"):
        run(copy, line)
    assert (copy / ".gitignore").read_text().startswith("keys/\n")


def test_the_schemas_are_published_and_each_file_names_one_that_accepts_it(folder):
    published = {path.name: json.loads(path.read_text()) for path in POLICIES.glob("schemas/*")}
    written = {path.name: json.loads(path.read_text()) for path in folder.glob("schemas/*")}
    assert published == written, "run `dandyroll schemas --config policies`"
    for line in ("tenants add news --observe", "keys compromise acme-1 --since 1d", "tenants retire news"):
        run(folder, line)
    run(folder, "token --proxy --all-tenants --name edge --tenant-header x-team")
    append(folder / "dandyroll.yaml", "archive: old\nconsole: off\nmetrics_listen: 9464\nseals: {every: 30s}\n")
    for path in folder.rglob("*.yaml"):
        schema = json.loads((path.parent / re.search(r"\$schema=(\S+)", path.read_text())[1]).read_text())
        jsonschema.validate(parse_yaml(path.read_text()), schema)
    for path in POLICIES.glob("examples/*.yaml"):
        jsonschema.validate(parse_yaml(path.read_text()), published["tenant.json"])


@pytest.mark.parametrize(
    "text",
    ["{}", "{watermark: {scheme: gumbel}}"]
    + [
        f"{{watermark: off, {field}}}"
        for field in ("retention: 90", "unmarkabel: warn", "api_keys: [dr-x]", "models: {m: {retention: 1d}}")
    ],
)
def test_the_schema_refuses_what_the_loader_does(text):
    schema = json.loads((POLICIES / "schemas/tenant.json").read_text())
    assert not jsonschema.Draft202012Validator(schema).is_valid(parse_yaml(text))


@pytest.mark.parametrize("plugin", ["", "--plugin"])
def test_observing_needs_no_key_and_one_command_leads_to_what_init_writes(tmp_path, plugin):
    folder = tmp_path / "observing"
    assert "vllm serve" not in invoke("init", folder, "--observe").stdout
    config, comments = load_config(folder), re.findall("#.*", (folder / "dandyroll.yaml").read_text())
    assert (config.keys, config.tenants["acme"].watermark, config.settings.backends[0].watermark) == ({}, None, None)

    assert ("vllm-args" if plugin else "--watermark-config") in run(folder, f"tenants mark acme {plugin}").stdout
    invoke("init", tmp_path / "marking", *plugin.split())
    config, expected = load_config(folder), load_config(tmp_path / "marking")
    assert (config.settings, config.tenants["acme"].marks) == (expected.settings, expected.tenants["acme"].marks)
    assert re.findall("#.*", (folder / "dandyroll.yaml").read_text()) == comments
    assert "marks with acme-1 already" in run(folder, "tenants mark acme", check=False).stderr


def test_of_several_backends_only_the_named_one_is_declared_to_mark(tmp_path):
    backends = [{"url": f"http://{name}.invalid", "watermark": "off"} for name in ("embed", "chat")]
    write_config(tmp_path, backends, {"acme": {"watermark": "off"}})
    assert "name with --backend" in run(tmp_path, "tenants mark acme", check=False).stderr
    run(tmp_path, "tenants mark acme --backend http://chat.invalid/v1")
    assert [each.watermark and each.watermark.key for each in load_config(tmp_path).settings.backends] == [
        None,
        "acme-1",
    ]


def test_a_rotated_key_is_named_after_its_own_tenant_and_owners_are_kept(tmp_path):
    write_config(tmp_path, PLUGIN, {name: {"watermark": {"key": "acme-1"}} for name in ("acme", "team2")})
    for line in ("keys rotate team2", "keys rotate acme", "keys retire acme-1"):
        run(tmp_path, line)
    info = load_config(tmp_path).key_info
    owners = {key_id: entry.tenants for key_id, entry in info.items()}
    assert owners == {"acme-1": ("acme", "team2"), "team2-1": ("team2",), "acme-2": ("acme",)}
    assert info["acme-2"].created <= info["acme-1"].retired <= datetime.now(UTC)


def test_a_compromised_key_leaves_every_policy_and_cannot_come_back(tmp_path):
    leaked = {"watermark": {"key": "acme-1"}}
    tenants = {
        "acme": leaked | {"models": {"coder": {"watermark": {"key": "acme-1", "scheme": "gumbel"}}}},
        "bolt": {"watermark": {"key": "bolt-1"}, "previous_keys": ["acme-1"]},
    }
    write_config(tmp_path, [{"url": "http://engine.invalid", **leaked}], tenants)
    for since in ("soon", "2999-01-01"):
        assert run(tmp_path, f"keys compromise acme-1 --since {since}", check=False).exit_code == 2
    assert "acme-2.key" in run(tmp_path, "keys compromise acme-1 --since 2026-03-01T12:00+01:00").stdout
    run(tmp_path, "keys compromise acme-1 --since 1d")

    config = load_config(tmp_path)
    assert [tenant.key_ids for tenant in config.tenants.values()] == [{"acme-2"}, {"bolt-1"}]
    assert config.info_of("acme-1").compromised == datetime(2026, 3, 1, 11, tzinfo=UTC)
    assert config.info_of("acme-1").tenants == ("acme", "bolt") and "acme-1" in config.keys
    assert "its key acme-1 is compromised" in run(tmp_path, "check --offline", check=False).stdout
    write_config(tmp_path, PLUGIN, tenants)
    with pytest.raises(ConfigError, match="acme-1 is compromised"):
        load_config(tmp_path)


def test_a_retired_tenant_loses_its_tokens_and_keeps_its_key(folder):
    tokens = re.findall(r"dr-\S+", run(folder, "tenants add news").stdout)
    board = run(folder, "token --tenant news --tenant acme --name board --auditor").stdout.strip()
    run(folder, "tenants retire news")
    config = load_config(folder)
    assert [config.caller(token) for token in tokens] == [None, None]
    assert config.caller(board).tenants["news"].retention == 90 * 86_400
    assert config.info_of("news-1").retired and "news-1" in config.keys
    for line in ("token --tenant news --name x", "keys rotate news", "tenants retire news"):
        assert "news is retired" in run(folder, line, check=False).stderr
    run(folder, "tenants retire acme")
    assert not load_config(folder).active_tenants


def test_a_change_is_logged_with_who_made_it_and_no_secret(folder, monkeypatch):
    monkeypatch.setenv("SUDO_USER", "ann")
    watcher = ConfigWatcher(before := load_config(folder))
    assert watcher.poll() is None
    token = run(folder, "token --tenant acme --name cms").stdout.strip()
    (line,) = map(json.loads, (folder / "changes.log").read_text().splitlines())
    assert (line["user"], line["command"], line["file"]) == ("ann", "dandyroll token", "tenants/acme.yaml")
    assert [entry["name"] for entry in line["changed"]["api_keys"][1]] == ["app", "cms"]

    append(folder / "dandyroll.yaml", "redis: redis://:sesame@r.invalid\nlimits: {choices: 0}\n")
    with pytest.raises(ConfigError):
        watcher.poll()
    assert watcher.poll() is None
    (folder / "dandyroll.yaml").write_text((folder / "dandyroll.yaml").read_text().replace("choices: 0", "choices: 2"))
    changes = dict(policy_changes(before, watcher.poll()))
    assert [limits["choices"] for limits in changes["dandyroll.yaml"]["limits"]] == [128, 2]
    assert "sesame" not in str(changes) and token not in str(changes)


def test_a_secret_that_is_written_after_the_edit_that_names_it_is_noticed(folder):
    watcher = ConfigWatcher(load_config(folder))
    append(folder / "dandyroll.yaml", "    api_key_file: backend.secret\n")
    with pytest.raises(ConfigError, match=r"backend\.secret"):
        watcher.poll()
    assert watcher.poll() is None
    (folder / "backend.secret").write_text("sesame")
    assert list(watcher.poll().backend_tokens.values()) == ["sesame"]


def test_a_new_key_that_a_tenant_names_already_is_listed_as_that_tenants(folder):
    append(folder / "tenants/acme.yaml", "previous_keys: [spare]\n")
    run(folder, "keys new spare")
    assert load_config(folder).info_of("spare").tenants == ("acme",)


@pytest.mark.parametrize("seed", range(4))
def test_any_run_of_commands_keeps_the_config_valid_and_every_key_with_its_owners(tmp_path, seed):
    """A command that is refused changes nothing."""
    shared = {
        "watermark": {"key": "a-1"},
        "models": {"m": {"watermark": {"scheme": "gumbel"}}, "n": {"watermark": "off"}},
    }
    backends = PLUGIN if seed % 2 else [{"url": "http://engine.invalid", "watermark": {"key": "a-1"}}]
    config, rng = load_config(write_config(tmp_path, backends, {"a": shared, "b": shared})), random.Random(seed)
    for _ in range(30):
        tenant, key = rng.choice("abcd"), rng.choice(sorted(config.keys))
        lines = [
            f"tenants add {tenant}", f"tenants add {tenant} --observe", f"tenants mark {tenant} --plugin",
            f"tenants retire {tenant}", f"keys rotate {tenant}", f"keys rotate {tenant} --model m",
            f"keys retire {key}", f"keys compromise {key} --since 1d", f"token --tenant {tenant} --name x",
            f"token revoke app --tenant {tenant}",
        ]  # fmt: skip
        result, before, config = run(tmp_path, rng.choice(lines), check=False), config, load_config(tmp_path)
        assert "a fault in" not in result.stderr
        assert result.exit_code == 0 or config == before
        assert before.keys.items() <= config.keys.items()
        for name, old in before.tenants.items():
            assert all(name in config.info_of(key).tenants for key in old.key_ids - config.tenants[name].key_ids)
        assert not any(config.info_of(key).retired for each in config.active_tenants.values() for key in each.key_ids)
