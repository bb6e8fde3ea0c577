import re
import runpy
from pathlib import Path

import pytest

from idx_files import write_stripes

ROOT = Path(__file__).resolve().parents[2]
SHARED = ROOT.parent / "shared" / "data" / "mnist"
main = runpy.run_path(str(ROOT / "examples" / "mnist.py"))["main"]


def final_accuracy(output):
    return float(re.findall(r"test accuracy ([\d.]+)%", output)[-1])


def test_it_learns_and_times_both_models(tmp_path, capsys):
    write_stripes(tmp_path)
    main(["--data", str(tmp_path), "--epochs", "10", "--baseline", "eager"])
    output, progress = capsys.readouterr()
    assert final_accuracy(output) == 100
    assert re.search(r"kasam: [\d.]+ s\n.*dense eager: [\d.]+ s", output)
    assert "epoch 1/10" in progress


def test_a_folder_without_the_files_ends_in_one_line(tmp_path):
    with pytest.raises(SystemExit, match="has no train-images-idx3-ubyte"):
        main(["--data", str(tmp_path)])


@pytest.mark.skipif(not SHARED.is_dir(), reason="MNIST is not in ../shared")
def test_it_reaches_97_percent_on_mnist(capsys):
    main(["--data", str(SHARED), "--epochs", "3", "--baseline", "none"])
    assert final_accuracy(capsys.readouterr().out) >= 97
