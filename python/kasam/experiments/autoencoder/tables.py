"""Tables 1 and 2 as text, beside the published values."""

from collections.abc import Iterator, Mapping
from typing import Any

from kasam.experiments.autoencoder.cells import PUBLISHED, TABLES, Cell
from kasam.table import format_table

_TITLES = {
    "1a": "Table 1a, sparsification",
    "1b": "Table 1b, encoder",
    "1c": "Table 1c, decoder",
    "2": "Table 2, latent dimensions",
}
_MODEL = ("data", "encoder", "decoder", "latent", "lambda")
_SCORES = ("MSE", "published", "accuracy %", "published", "parameters", "edges near 0, %")


def format_tables(results: Mapping[Cell, Mapping[str, Any]]) -> Iterator[str]:
    """Each table that has a measured cell, and then any cells that are not in the paper."""
    tables = {_TITLES[name]: cells for name, cells in TABLES.items()}
    tables["Not in the paper"] = sorted(cell for cell in results if cell not in PUBLISHED)
    for title, cells in tables.items():
        if any(cell in results for cell in cells):
            rows = [_row(cell, results.get(cell, {})) for cell in cells]
            yield f"{title}\n\n{format_table([(*_MODEL, *_SCORES), *rows], '<<<' + '>' * 8)}"


def _row(cell: Cell, record: Mapping[str, Any]) -> list[str]:
    mse, accuracy = PUBLISHED.get(cell, (None, None))
    scores = (
        (record.get("mse"), ".4f"),
        (mse, ".4f"),
        (record.get("accuracy"), ".2f"),
        (accuracy, ".2f"),
        (record.get("parameters"), ","),
        (record.get("near_zero"), ".1f"),
    )
    return [*map(str, cell), *("-" if each is None else format(each, how) for each, how in scores)]
