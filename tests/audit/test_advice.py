"""Each cause gets a remedy that works as it is written."""

import json
import re
import shlex
import time

import yaml

from dandyroll_gateway.ledger.storage import store
from dandyroll_harness import toy_model
from dandyroll_harness.commands import invoke
from dandyroll_harness.traffic import deliver, entry, keep_up, marked, row, sealing_folder
from dandyroll_policies.config import load_config
from dandyroll_policies.decision import Warnings


def report_of(folder, *options):
    return json.loads(invoke("audit", "--config", folder, "--format", "json", *options).stdout)


def test_the_largest_cause_comes_first_with_who_acts_and_where(client, folder, rng):
    greedy = row(toy_model.unmarked(rng, 40, 0), "bypassed", Warnings.TEMPERATURE_ZERO, temperature=0)
    cool = [row(marked(rng, 60, 0.01), temperature=0.2) for _ in range(54)]
    warm = [row(marked(rng, 60, 0.7)) for _ in range(44)]
    entries = [entry(one, time.time(), rng) for one in [greedy] * 2 + cool + warm]
    store.write(client, [*entries, entry(warm[0], time.time(), rng, tenant="globex")])
    report = report_of(folder)
    predictable, temperature_zero = report["remedies"]
    assert predictable["responses"] == report["total"]["outcomes"]["predictable"] > 50
    assert "use one under 0.5" in predictable["steps"][0]["action"]
    assert {key: predictable["steps"][-1][key] for key in ("files", "setting")} == {
        "files": ["tenants/acme.yaml"],
        "setting": "served_match: true",
    }
    assert temperature_zero["finding"].startswith("2% of responses (2 of 101) use temperature 0")
    assert temperature_zero["finding"].endswith("All of them are acme's.")
    assert "Set `unmarkable: near_ties` in tenants/acme.yaml." in report["advice"][1]


def test_every_cause_has_a_remedy_whose_settings_and_commands_work_as_pasted(mixed_folder, tmp_path, monkeypatch):
    report = report_of(mixed_folder)
    losses = [count for cause, count in report["total"]["outcomes"].items() if count and cause != "detectable"]
    assert len(losses) == 8 and set(losses) <= {remedy["responses"] for remedy in report["remedies"]}

    invoke("init", tmp_path, "--observe")
    (tmp_path / "tenants/globex.yaml").write_text("watermark: off\n")
    monkeypatch.chdir(tmp_path)
    for step in (step for remedy in report["remedies"] for step in remedy["steps"]):
        if step["command"] and step["command"].startswith("dandyroll tenants"):
            invoke(*shlex.split(step["command"])[1:])
            assert load_config(tmp_path).tenants[step["command"].split()[-1]].watermark
        for path in map(tmp_path.joinpath, step["files"] or ["tenants/acme.yaml"]) if step["setting"] else ():
            path.write_text(yaml.safe_dump(yaml.safe_load(path.read_text()) | yaml.safe_load(step["setting"])))
    assert load_config(tmp_path).tenants["acme"].unmarkable == "near_ties"
    assert any(tenant.watermark for tenant in load_config(tmp_path).tenants.values())


def test_only_a_tenant_that_has_no_mark_now_is_told_to_turn_it_on(tmp_path, redis_url, rng):
    folder = sealing_folder(tmp_path / "config", redis_url)
    policy = folder / "tenants/globex.yaml"
    policy.write_text(yaml.safe_dump(yaml.safe_load(policy.read_text()) | {"watermark": "off"}))
    story = row(toy_model.unmarked(rng, 200, 0.6), "off")
    deliver(folder, [entry(story, time.time(), rng, tenant, key=None) for tenant in ("acme", "acme", "globex")])
    keep_up(folder)
    turn_on, is_on = report_of(folder)["remedies"][0]["steps"]
    assert turn_on["command"] == "dandyroll tenants mark globex" and turn_on["gains"]
    assert (is_on["command"], is_on["files"], is_on["gains"]) == (None, ["tenants/acme.yaml"], [])
    [advice] = report_of(folder, "--tenant", "acme")["advice"]
    assert "tenants mark" not in advice and "The mark is on for acme now" in advice and "Expected gain" in advice


def test_each_loss_says_what_its_remedy_gains(mixed_folder):
    report = report_of(mixed_folder)
    for remedy, advice in zip(report["remedies"], report["advice"], strict=True):
        assert not remedy["responses"] or re.search(
            r"points? (from the text alone|with re-scoring|by served)|as about", advice
        )
