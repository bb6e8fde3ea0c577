import pytest
import torch

from kasam.bench import report
from kasam.bench.cases import Case
from kasam.bench.contenders import Setting
from kasam.bench.race import Measurement, Race


def made_up_race(target):
    measured = {
        "kasam": Measurement(2e-3, 1e-3, 2**20, None),
        "dense-eager": Measurement(6e-3, 8e-3, None, 1e-7),
        "embedding-bag": Measurement(9e-3, 5e-3, None, 1e-7),
        "nn": Measurement(1e-3, 1e-4, 0, None),
    }
    setting = Setting(Case(1000, 100, 10, 8, target=target), torch.device("cpu"))
    return Race(setting, measured, {"inkan": "not installed"}, forward_bytes=10**6)


def test_each_pass_is_compared_with_its_own_fastest_baseline():
    result = report.as_json(made_up_race(None), bandwidth=4e9)
    assert result["fastest_baseline"] == "dense-eager"
    assert (result["speedup"], result["forward_speedup"]) == pytest.approx((3, 5))
    assert result["forward_picoseconds_per_edge"] == pytest.approx(1000)
    assert result["forward_share_of_copy_bandwidth"] == pytest.approx(0.25)


def test_the_summary_marks_a_missed_target():
    header, met, missed, mean = report.summary_table(
        [made_up_race(2.5), made_up_race(4)], bandwidth=4e9
    ).splitlines()
    assert "ps / edge" in header and met.endswith("25%")
    assert "missed" not in met and "4x missed" in missed
    assert mean.endswith("3.00x")


def test_the_table_has_every_contender():
    lines = report.race_table(made_up_race(None)).splitlines()
    assert " ".join(lines[2].split()) == "kasam 2.00 ms 1.00x 1.00 ms 1.00x 1.0 MiB -"
    assert lines[-2].split()[0] == "nn.Linear"
    assert lines[-1].strip() == "inkan: not installed"
