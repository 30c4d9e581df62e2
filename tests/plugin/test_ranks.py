"""Two ranks of one engine, each with a key folder of its own, joined by a real process group."""

import copy
from concurrent.futures import ThreadPoolExecutor
from types import SimpleNamespace

import pytest
from torch import distributed

from dandyroll_engine.vllm.intake import Intake
from dandyroll_engine.watermark import XARG, Watermark

MARK, END = Watermark(key="acme-1"), 2
PARAMS = SimpleNamespace(extra_args={XARG: MARK.to_json()}, temperature=1, eos_token_id=END, allowed_token_ids=None)


@pytest.mark.parametrize(
    ("keys", "served"), [((7, 7), True), ((7, None), False), ((None, 7), False), ((7, 8), False), ((None, None), False)]
)
def test_ranks_mark_only_if_all_hold_the_same_key(tmp_path, monkeypatch, keys, served):
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "lo")
    store = distributed.HashStore()

    def admit(rank):
        (folder := tmp_path / str(rank)).mkdir()
        if keys[rank]:
            (folder / "acme-1.key").write_text(str(keys[rank]))
        params, mark, key = Intake(folder, [distributed.ProcessGroupGloo(store, rank, 2)])(copy.copy(PARAMS))
        return params.allowed_token_ids, mark, key

    with ThreadPoolExecutor(2) as pool:
        assert list(pool.map(admit, range(2))) == [(None, MARK, 7) if served else ([END], None, 0)] * 2
