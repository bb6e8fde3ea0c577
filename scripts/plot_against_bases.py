"""Draws each contender's time and memory against K, from `kasam bench --suite bases --json`."""

import argparse
import json
from pathlib import Path

from matplotlib.figure import Figure
from matplotlib.ticker import LogLocator, StrMethodFormatter

# The key of each panel's figure, the factor to its unit, and its title.
PANELS = (("step_seconds", 1e3, "Time of a step (ms)"), ("peak_bytes", 2**-20, "Peak memory (MiB)"))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("results", type=Path)
    parser.add_argument("image", type=Path)
    args = parser.parse_args()
    results = json.loads(args.results.read_text())["results"]
    figure = Figure(figsize=(9, 3.4), layout="constrained")
    for axes, (key, factor, title) in zip(figure.subplots(1, 2), PANELS, strict=True):
        for name in dict.fromkeys(name for each in results for name in each["contenders"]):
            ran = [each for each in results if name in each["contenders"]]
            bases = [each["case"]["num_basis"] for each in ran]
            axes.loglog(
                bases, [each["contenders"][name][key] * factor for each in ran], "o-", label=name
            )
        axes.set(title=title, xlabel="K")
        axes.xaxis.set_major_locator(LogLocator(2))
        axes.minorticks_off()
        axes.grid(alpha=0.3)
        for axis in (axes.xaxis, axes.yaxis):
            axis.set_major_formatter(StrMethodFormatter("{x:g}"))
    figure.axes[0].legend()
    figure.savefig(args.image, dpi=110)


if __name__ == "__main__":
    main()
