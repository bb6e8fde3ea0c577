"""Plain-text tables."""

from collections.abc import Sequence


def format_table(rows: Sequence[Sequence[str]], align: str = "") -> str:
    """Lines up the columns of `rows`. `align` has a "<" or ">" for each; "<" is the default."""
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    specs = [f"{side}{width}" for side, width in zip(align + "<" * len(widths), widths)]  # noqa: B905
    return "\n".join("  ".join(map(format, row, specs)).rstrip() for row in rows)
