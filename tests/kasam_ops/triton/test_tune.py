"""The search for tiles and limits, with made-up timings in place of a card."""

import math

import pytest
import torch

pytest.importorskip("triton")

from kasam_ops.backends.triton import tiles, tune

TABLE = tiles.read_table()
CARD = tiles.make_card(TABLE["sm_90"], 132)


def test_finds_the_fastest_tile_and_leaves_the_others():
    entry, fastest = "dot_input.half", tiles.Tile(64, 64, 32, 4, 4)

    def measure(workload, card):
        assert (workload.result, workload.arithmetic) == ("input", "half")
        return 1 + sum(
            abs(math.log2(a / b)) for a, b in zip(card.tiles[entry], fastest, strict=True)
        )

    tuned = tune.tune(CARD, measure, only=entry)
    assert tuned.tiles == CARD.tiles | {entry: fastest}
    assert tuned.limits == CARD.limits


def test_finds_where_the_dense_kernels_stop_winning():
    def measure(workload, card):
        return workload.num_basis if workload.num_basis <= card.limits["dot.half"] else 50

    assert tune.best_limit(CARD, "dot.half", measure) == 48


def test_the_shipped_table_is_as_the_script_writes_it():
    assert tune.format_table(TABLE) == tiles.TABLE_PATH.read_text()
    for part in ("limits", "tiles"):
        assert TABLE["sm_80"][part].keys() == TABLE["sm_90"][part].keys()


def test_without_a_card_nothing_is_written(tmp_path, capsys, monkeypatch):
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    with pytest.raises(SystemExit):
        tune.main(["--output", str(tmp_path / "tiles.json")])
    assert "needs an NVIDIA card" in capsys.readouterr().err
    assert not list(tmp_path.iterdir())


@pytest.mark.gpu
@pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")
def test_tunes_one_entry_on_a_card(tmp_path):
    tune.main(["--only", "few_input.small", "--output", str(tmp_path / "tiles.json")])
    section = tiles.read_table(tmp_path / "tiles.json")[tiles.family(torch.cuda.current_device())]
    assert torch.cuda.get_device_name() in section["measured_on"]
