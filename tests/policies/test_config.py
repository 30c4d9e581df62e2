import codecs
import shutil
import stat
from pathlib import Path

import pytest
from hypothesis import given
from hypothesis import strategies as st

from dandyroll_harness.commands import invoke
from dandyroll_harness.gateway import ensure_key
from dandyroll_policies.admin import write_starter
from dandyroll_policies.config import load_config
from dandyroll_policies.files import ConfigError, read_section
from dandyroll_policies.settings import Settings
from dandyroll_policies.tenant import Tenant

EXAMPLES = Path(__file__).parents[2] / "policies/examples"
TENANT, SETTINGS = "tenants/acme.yaml", "dandyroll.yaml"


@pytest.fixture
def folder(tmp_path):
    write_starter(tmp_path, "acme", "http://127.0.0.1:8000", plugin=False, listen="127.0.0.1:8080")
    return tmp_path


def edit(path, old, new):
    assert old in path.read_text()
    path.write_text(path.read_text().replace(old, new))


def test_a_starter_is_private_dual_keyed_and_knows_its_tokens(tmp_path):
    tokens = write_starter(tmp_path / "new", "acme", "http://127.0.0.1:8000", plugin=False, listen="8080")
    config = load_config(tmp_path / "new")
    assert all(stat.S_IMODE(path.stat().st_mode) & 0o077 == 0 for path in tmp_path.rglob("*"))
    assert config.tenants["acme"].watermark.scheme == "dual_key_gumbel"
    assert config.settings.listen.host == "127.0.0.1"
    rights = [(caller.may_generate, caller.may_audit) for caller in map(config.caller, (tokens.api, tokens.auditor))]
    assert rights == [(True, False), (False, True)]
    assert config.caller("") is None
    assert str(config.keys["acme-1"]) not in repr(config)


def test_a_starter_replaces_nothing(folder):
    key = load_config(folder).keys
    with pytest.raises(ConfigError, match="exists already"):
        write_starter(folder, "acme", "http://other", plugin=False, listen="1")
    assert load_config(folder).keys == key


@pytest.mark.parametrize(
    ("file", "old", "new", "message"),
    [
        (TENANT, "unmarkable:", "unmarkabel:", "unmarkabel: unknown field; did you mean unmarkable?"),
        (
            TENANT,
            "context_width",
            "context_widht",
            "watermark.context_widht: unknown field; did you mean context_width?",
        ),
        (TENANT, "dual_key_gumbel,", "gumble,", "watermark.scheme: Input should be 'gumbel', 'dual_key_gumbel'"),
        (TENANT, "dedup: single_turn", "gamma: 0.5", "gamma belongs to the scheme greenlist"),
        (TENANT, "key: acme-1", "key: acme-9", "acme-9.key"),
        (TENANT, "retention: 90d", "retention: 90", "retention: expected a positive number and a unit"),
        (TENANT, "retention: 90d", "unmarkable: reject", "unmarkable is set twice"),
        (TENANT, "retention: 90d", "\tretention: 90d", "line 14: it is indented with a tab"),
        (TENANT, "opt_out: false", "opt_out:\xa0false", "line 13: it has a no-break space"),
        (TENANT, "\nwatermark: {", "\n# watermark: {", "watermark: Field required"),
        (TENANT, "retention: 90d", "models: {m: {retention: 1d}}", "models.m.retention: unknown field"),
        (TENANT, "api_keys:\n  - ", "# ", "never runs without authentication"),
        (SETTINGS, "dual_key_gumbel", "synthid", "backends[0]: stock vLLM has only"),
        (SETTINGS, "listen: 127.0.0.1:8080", "listen: everywhere", "listen: expected host:port"),
        (SETTINGS, "# redis:", "cors_origins: ['*']\n#", "cors_origins[0]: expected scheme://host"),
        (SETTINGS, "http://127", "127", "backends[0].url: expected http://"),
        (SETTINGS, "# api_key_file: backend.secret", "ca_file: dandyroll.yaml", "ca_file: no PEM certificate"),
        (SETTINGS, "# api_key_file", "api_key_file", "backend.secret: No such file"),
    ],
)
def test_a_mistake_is_named_by_file_field_and_cause(folder, file, old, new, message):
    edit(folder / file, old, new)
    with pytest.raises(ConfigError) as raised:
        load_config(folder)
    assert message in str(raised.value)
    assert str(folder) in str(raised.value)


@pytest.mark.parametrize(
    ("file", "old", "new"),
    [
        (TENANT, "key: acme-1", "key: 7770777"),
        (TENANT, "api_keys:", "api_keys:\n  - dr-7770777"),
        (TENANT, "api_keys:", 'api_keys: [dr-7770777: "x" "'),
        (TENANT, "{name: app,", "{dr-7770777, name: app,"),
        (SETTINGS, "# redis: redis://", "redis: reddis://:7770777@"),
        (SETTINGS, "http://", "http://user:7770777@"),
        ("keys/acme-1.key", "\n", "x7770777"),
    ],
)
def test_a_misplaced_secret_is_not_quoted(folder, file, old, new):
    edit(folder / file, old, new)
    with pytest.raises(ConfigError) as raised:
        load_config(folder)
    assert "7770777" not in str(raised.value)


def test_a_token_belongs_to_one_tenant(folder):
    shutil.copy(folder / TENANT, folder / "tenants/other.yml")
    with pytest.raises(ConfigError, match="a token also belongs to"):
        load_config(folder)


def test_files_saved_on_windows_read_the_same(folder):
    clean = load_config(folder)
    for name in (TENANT, SETTINGS, "keys/acme-1.key"):
        (folder / name).write_bytes(codecs.BOM_UTF8 + (folder / name).read_bytes().replace(b"\n", b"\r\n") + b"\r\n")
    assert load_config(folder) == clean


def test_an_override_inherits_what_it_does_not_set():
    models = {
        "code": {"watermark": {"scheme": "gumbel"}},
        "own": {"watermark": {"key": "b"}},
        "free": {"watermark": False},
    }
    general = {"watermark": {"key": "a", "alpha": 0.3, "dedup": "all"}, "unmarkable": "Reject", "previous_keys": ["z"]}
    tenant = Tenant.model_validate(general | {"models": models})
    code, own = tenant.policy_for("code"), tenant.policy_for("own")
    assert (code.watermark.key, code.watermark.scheme, code.watermark.dedup, code.unmarkable) == (
        "a",
        "gumbel",
        "all",
        "reject",
    )
    assert ([mark.key for mark in code.marks], [mark.key for mark in own.marks]) == (["a", "z"], ["b"])
    assert own.watermark.alpha == 0.3
    assert tenant.policy_for("free").marks == ()
    assert tenant.policy_for("another") is tenant


field_names = st.sampled_from([*Tenant.model_fields, *Settings.model_fields, "url", "key", "scheme"])
yaml_values = st.recursive(
    st.sampled_from(
        [
            "off",
            "1",
            "a",
            "null",
            "[]",
            "plugin",
            "1d",
            ".nan",
            "2027-01-02",
            "2027-13-45",
            "!!binary x",
            "0x_",
            "!!bool x",
        ]
    ),
    lambda inner: (
        inner.map("[{}]".format)
        | st.dictionaries(field_names, inner, max_size=3).map(
            lambda fields: "{" + ", ".join(f"{name}: {value}" for name, value in fields.items()) + "}"
        )
    ),
)


@given(text=yaml_values | st.text(max_size=30), model=st.sampled_from([Tenant, Settings]))
def test_any_file_is_read_or_explained(tmp_path_factory, text, model):
    path = tmp_path_factory.getbasetemp() / "any.yaml"
    path.write_text(text)
    try:
        assert isinstance(read_section(path, model), model)
    except ConfigError as error:
        assert all(problem.startswith(str(path)) for problem in error.problems)


def test_the_examples_are_valid(folder):
    (folder / TENANT).unlink()
    for example in EXAMPLES.glob("*.yaml"):
        for policy in read_section(Path(shutil.copy(example, folder / "tenants")), Tenant).policies:
            for mark in policy.marks:
                ensure_key(folder, mark.key)
    assert len(load_config(folder).tenants) == 3


def test_rotation_keeps_comments_permissions_and_every_key(folder):
    def keys(*arguments, check=True):
        return invoke("keys", *arguments, "--config", folder, check=check)

    assert "marks with acme-2, and with acme-1 only" in keys("rotate", "acme").stdout
    assert "marks with acme-3, and with acme-2 only" in keys("rotate", "acme").stdout
    config = load_config(folder)
    assert [mark.key for mark in config.tenants["acme"].marks] == ["acme-3", "acme-2", "acme-1"]
    assert len(set(config.keys.values())) == 3
    assert "# or near_ties, raise_temperature, reject" in (folder / TENANT).read_text()
    assert stat.S_IMODE((folder / TENANT).stat().st_mode) == 0o600

    for key_id, cause in (("acme-3", "is the current key"), ("acme-1", "would have no backend")):
        refused = keys("retire", key_id, check=False)
        assert refused.exit_code == 1 and cause in refused.stderr
    keys("retire", "acme-2")
    config = load_config(folder)
    assert config.tenants["acme"].previous_keys == ("acme-1",)
    assert "acme-2" in config.keys
