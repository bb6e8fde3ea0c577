"""Chooses each kernel's tile from a card's table, cuts it to the problem and sizes the grid."""

from collections.abc import Callable
from typing import NamedTuple

from triton import next_power_of_2

from kasam_ops.backends.triton.layout import FEW_OUTPUTS, Layout, blocks
from kasam_ops.backends.triton.problem import Problem
from kasam_ops.backends.triton.tiles import Card, Tile

_SMALLEST_PRODUCT = 16
# Hopper's warpgroup instructions take no fewer rows.
_WARPGROUP_ROWS = 64
# Locating a value again for another chunk costs about as much as this many more bases.
_CHUNK_COST = 3


class Fit(NamedTuple):
    problem: Problem  # with its block sizes
    programs: int
    tile: Tile
    entry: str = ""  # the tile's name in the table

    @property
    def is_small(self) -> bool:
        return self.entry.endswith(".small")


def _choose(
    card: Card,
    problem: Problem,
    name: str,
    cut: Callable[[Tile], Fit],
    splits: int = 1,
    fewest_rows: int | None = None,
) -> Fit:
    """The large tile if it gives the card enough programs, and otherwise the small one."""
    multiplies = name.startswith(("dot", "runs"))
    arithmetic = problem.arithmetic if multiplies else problem.arithmetic.replace("tf32", "float32")
    entry = f"{name}.{arithmetic}"
    if tile := card.tiles.get(entry):
        fit = cut(tile)
        while (
            fewest_rows and tile.rows > fewest_rows and 4 * fit.programs < 3 * card.multiprocessors
        ):
            tile = tile._replace(rows=tile.rows // 2)
            fit = cut(tile)
        if 3 * fit.programs * splits >= card.multiprocessors:
            return fit._replace(entry=entry)
    return cut(card.tiles[f"{name}.small"])._replace(entry=f"{name}.small")


def _block(count: int, most: int, least: int = 1) -> int:
    return max(least, min(most, next_power_of_2(count)))


def _block_bases(layout: Layout, most: int) -> int:
    sizes = [1 << bits for bits in range(most.bit_length())]
    return min(
        sizes,
        key=lambda size: (
            sum(blocks(each, size) for each in layout.densities) * (size + _CHUNK_COST)
        ),
    )


def _product_blocks(problem: Problem, tile: Tile, rows: int, edges: int) -> Problem:
    bases = _block_bases(problem.layout, max(8, tile.lanes // 8))
    return problem.changed(
        block_rows=_block(rows, tile.rows, _SMALLEST_PRODUCT),
        block_edges=_block(edges, tile.lanes // bases, _SMALLEST_PRODUCT // bases or 1),
        block_bases=bases,
        block_outputs=_block(problem.layout.outputs, tile.outputs, _SMALLEST_PRODUCT),
    )


def dot_forward(card: Card, problem: Problem) -> Fit:
    rows = problem.signals.all.rows

    def cut(tile: Tile) -> Fit:
        fitted = _product_blocks(problem, tile, rows, problem.layout.edges)
        layout = fitted.layout
        programs = blocks(rows, layout.block_rows) * layout.groups * layout.output_blocks
        return Fit(fitted, programs, tile)

    return _choose(card, problem, "dot_forward", cut, fewest_rows=_WARPGROUP_ROWS)


def dot_input(card: Card, problem: Problem) -> Fit:
    pixels = problem.signals.all.pixels

    def cut(tile: Tile) -> Fit:
        fitted = _product_blocks(problem, tile, pixels, problem.layout.inputs)
        layout = fitted.layout
        programs = blocks(pixels, layout.block_rows) * blocks(layout.inputs, layout.block_edges)
        return Fit(fitted, programs * layout.groups, tile)

    return _choose(card, problem, "dot_input", cut)


def dot_weight(card: Card, problem: Problem, weight: bool, base: bool, bias: bool) -> Fit:
    rows = problem.signals.all.rows

    def cut(tile: Tile) -> Fit:
        if not weight:  # the base alone has too few tiles to fill a card with the widest
            tile = tile._replace(outputs=min(tile.outputs, 128))
        fitted = _product_blocks(problem, tile, rows, problem.layout.edges)
        layout = fitted.layout
        tiles = weight * layout.edge_blocks * layout.chunks
        tiles += blocks(base * layout.edges + bias, layout.depth)
        return Fit(fitted, layout.groups * tiles * layout.output_blocks, tile)

    return _choose(card, problem, "dot_weight", cut, splits=most_splits(rows, 1))


def most_splits(rows: int, block_rows: int) -> int:
    """Below this many rows each, splits do not repay the launch that adds them."""
    return max(1, rows // max(256, 8 * block_rows))


def _gather_blocks(problem: Problem, tile: Tile, rows: int, lanes: int) -> Problem:
    """Keeps the tile's volume: what one axis cannot use goes to the next."""
    outputs = _block(problem.layout.outputs, max(tile.outputs, FEW_OUTPUTS))
    area = max(1, tile.rows * tile.lanes * tile.outputs // outputs)
    lanes = _block(lanes, max(tile.lanes, area // tile.rows))
    rows = _block(rows, area // lanes)
    return problem.changed(block_rows=rows, block_edges=lanes, block_outputs=outputs)


def _gather_name(problem: Problem) -> str:
    return "few" if problem.layout.has_few_outputs else "gather"


def gather_forward(card: Card, problem: Problem) -> Fit:
    rows, groups, edges = problem.signals.all.rows, problem.layout.groups, problem.layout.edges

    def cut(tile: Tile) -> Fit:
        fitted = _gather_blocks(problem, tile, rows, next_power_of_2(edges) * groups)
        lanes = fitted.layout.block_edges
        block_edges = _block(edges, lanes)
        fitted = fitted.changed(block_edges=block_edges, block_groups=lanes // block_edges)
        layout = fitted.layout
        programs = blocks(rows, layout.block_rows) * blocks(groups, layout.block_groups)
        return Fit(fitted, programs * layout.output_blocks, tile)

    return _choose(card, problem, f"{_gather_name(problem)}_forward", cut)


def gather_input(card: Card, problem: Problem) -> Fit:
    pixels, channels = problem.signals.all.pixels, problem.layout.channels

    def cut(tile: Tile) -> Fit:
        fitted = _gather_blocks(problem, tile, pixels, channels)
        layout = fitted.layout
        programs = blocks(pixels, layout.block_rows) * blocks(channels, layout.block_edges)
        return Fit(fitted, programs, tile)

    return _choose(card, problem, f"{_gather_name(problem)}_input", cut)


def histogram_weight(card: Card, problem: Problem, weight: bool) -> Fit:
    layout = problem.layout
    lanes = layout.groups * layout.edges

    def cut(tile: Tile) -> Fit:
        outputs = next_power_of_2(layout.outputs)
        # A warp should read x along whichever of rows and lanes is contiguous.
        most_lanes = tile.lanes if problem.signals.x[1] == 1 else min(tile.lanes, tile.rows)
        block_lanes = _block(lanes, most_lanes)
        fitted = problem.changed(
            block_rows=tile.rows * tile.lanes // block_lanes,
            block_edges=block_lanes,
            block_bases=_block(max(layout.densities), tile.outputs // outputs),
            block_outputs=outputs,
            stages=tile.stages,
        )
        chunks = fitted.layout.chunks if weight else 1
        return Fit(fitted, blocks(lanes, block_lanes) * chunks, tile)

    splits = most_splits(problem.signals.all.rows, 1)
    return _choose(card, problem, "histogram_weight", cut, splits=splits)


def runs_weight(card: Card, problem: Problem) -> Fit:
    """Its programs are those of one channel."""

    def cut(tile: Tile) -> Fit:
        fitted = problem.changed(
            block_rows=tile.rows,
            block_bases=tile.lanes,
            block_outputs=_block(problem.layout.outputs, tile.outputs, _SMALLEST_PRODUCT),
        )
        layout = fitted.layout
        return Fit(fitted, layout.taps * layout.chunks * layout.output_blocks, tile)

    return _choose(card, problem, "runs_weight", cut, splits=problem.layout.channels)
