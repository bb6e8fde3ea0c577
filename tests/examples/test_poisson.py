import runpy
from pathlib import Path

main = runpy.run_path(str(Path(__file__).resolve().parents[2] / "examples" / "poisson.py"))["main"]


def test_it_reaches_a_relative_error_of_a_thousandth(capsys):
    main(["--points", "512"])
    assert float(capsys.readouterr().out.split("relative L2 error:")[1]) < 1e-3
