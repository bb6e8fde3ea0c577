import pytest

from kasam.experiments.storage import ResultStore, replacing


def test_an_interrupted_write_keeps_the_old_file(tmp_path):
    path = tmp_path / "result"
    path.write_bytes(b"old")
    with pytest.raises(KeyboardInterrupt), replacing(path) as file:
        file.write(b"half")
        raise KeyboardInterrupt
    assert path.read_bytes() == b"old"
    assert list(tmp_path.iterdir()) == [path]


def test_results_are_kept_for_the_same_settings_only(tmp_path):
    ResultStore(tmp_path, {"seed": 1, "sizes": (2, 3)})["first"] = [0.1]
    with pytest.raises(ValueError, match="seed 1, not 2"):
        ResultStore(tmp_path, {"seed": 2, "sizes": (2, 3)})
    store = ResultStore(tmp_path, {"seed": 1, "sizes": (2, 3)})
    assert store["first"] == [0.1]
    assert "second" not in store


def test_a_damaged_result_is_named(tmp_path):
    (tmp_path / "first.json").write_text("[0.")
    with pytest.raises(ValueError, match=r"first\.json is damaged"):
        ResultStore(tmp_path, {})["first"]
