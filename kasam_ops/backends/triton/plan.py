"""Chooses the kernels for a call, once for each combination of shapes, strides and dtypes.

A plan is a function of the call's tensors. It allocates its own scratch memory, never waits for
the device, and adds in a fixed order.
"""

import dataclasses
import functools
import itertools
import math
from collections.abc import Callable, Sequence
from typing import Any

import torch
import triton.language as tl
from torch import Tensor

from kasam_ops.backends.triton import dot, fitting, gather, histogram, partials, runs
from kasam_ops.backends.triton.fitting import Fit
from kasam_ops.backends.triton.launch import Description, Launch, describe, loop_bound
from kasam_ops.backends.triton.layout import blocks
from kasam_ops.backends.triton.problem import Maybe, Problem, make_problem
from kasam_ops.backends.triton.tiles import Card
from kasam_ops.spec import Call

Plan = Callable[..., None]

_CACHED_PLANS = 1024
# Scratch memory: how many partial sums may be held, and how many values sorted, at once.
MOST_PARTIALS = 2**23
MOST_SORTED = 2**21
# With so few rows, writing the gradient takes longer than any way of summing it.
ROWS_NOT_WORTH_SORTING = 256
# torch.sort refuses a longer axis.
LONGEST_SORT = 2**31 - 1
_HALF_DTYPES = {tl.bfloat16: torch.bfloat16, tl.float16: torch.float16}


@functools.lru_cache(_CACHED_PLANS)
def forward(card: Card, call: Call, allow_tf32: bool, *tensors: Any) -> Plan:
    """The plan for `Backend.forward`, from descriptions of its tensors."""
    bounds, x, scale, weight, base, bias, y = tensors

    def problem_for(weight: Description, base: Maybe) -> Problem:
        parameters = (weight, base, bias)
        return make_problem(call, allow_tf32, bounds, x, scale, weight, y, None, parameters)

    problem = problem_for(weight, base)
    if not _is_dense(card, problem, "dot"):
        return _launch(gather.gather_forward, fitting.gather_forward(card, problem))
    return _dot_plan(dot.dot_forward, fitting.dot_forward, card, problem_for, weight, base, 3)


@functools.lru_cache(_CACHED_PLANS)
def backward(card: Card, call: Call, allow_tf32: bool, *tensors: Any) -> Plan:
    """The plan for `Backend.backward`, from descriptions of its tensors."""
    bounds, x, scale, weight, base, grad, grad_x, *gradients = tensors
    for_input = for_parameters = None
    if grad_x:
        for_input = _input_plan(card, call, allow_tf32, bounds, x, weight, base, grad, grad_x)
    if any(gradients):
        problem = make_problem(call, allow_tf32, bounds, x, scale, weight, grad, None, gradients)
        for_parameters = _parameters_plan(card, problem, gradients)

    def run(*tensors: Tensor) -> None:
        bounds, x, scale, weight, base, grad, grad_x, *gradients = tensors
        if for_input:
            for_input(bounds, x, weight, base, grad, grad_x)
        if for_parameters:
            for_parameters(bounds, x, scale, grad, *gradients)

    return run


def _launch(kernel: Any, fit: Fit, *arguments: Any, splits: int = 1) -> Launch:
    grid, tile = (fit.programs, splits), fit.tile
    arguments += fit.problem.arguments
    return Launch(kernel, grid, tile.warps, tile.stages, *arguments, entry=fit.entry)


def _is_dense(card: Card, problem: Problem, name: str) -> bool:
    """Whether to multiply by all K bases rather than fetch those that are not zero."""
    layout = problem.layout
    limit = card.limits.get(f"{name}.{problem.arithmetic}", 0)
    return not layout.has_few_outputs and sum(layout.densities) <= limit * layout.levels


def _input_plan(card: Card, call: Call, allow_tf32: bool, *tensors: Any) -> Plan:
    bounds, x, weight, base, grad, grad_x = tensors

    def problem_for(weight: Description, base: Maybe) -> Problem:
        parameters = (weight, base, None)
        problem = make_problem(call, allow_tf32, bounds, x, None, weight, grad, grad_x, parameters)
        return problem.changed(derivative=call.derivative + 1)

    problem = problem_for(weight, base)
    if not _is_dense(card, problem, "dot"):
        return _launch(gather.gather_input, fitting.gather_input(card, problem))
    return _dot_plan(dot.dot_input, fitting.dot_input, card, problem_for, weight, base, 2)


def _dot_plan(
    kernel: Any,
    fit_tile: Callable[[Card, Problem], Fit],
    card: Card,
    problem_for: Callable[..., Problem],
    weight: Description,
    base: Maybe,
    position: int,
) -> Plan:
    """A tensor-core kernel whose arguments have the weight at `position`, and then the base.

    Under autocast a large product rounds the two first, so that their tiles can go straight from
    memory to the tensor cores. A small one rounds them on chip, and saves the launches.
    """
    fit = fit_tile(card, problem_for(weight, base))
    dtype = _HALF_DTYPES.get(fit.problem.layout.operand)
    if dtype is None or fit.is_small or all(each[2] == dtype for each in (weight, base) if each):
        return _launch(kernel, fit)
    copies = [each and torch.empty(each[0], dtype=dtype, device="meta") for each in (weight, base)]
    launch = _launch(kernel, fit_tile(card, problem_for(*describe(copies))))

    def run(*tensors: Tensor) -> None:
        rounded = [
            None if each is None else each.new_empty(each.shape, dtype=dtype).copy_(each)
            for each in tensors[position : position + 2]
        ]
        launch(*tensors[:position], *rounded, *tensors[position + 2 :])

    return run


def _parameters_plan(card: Card, problem: Problem, gradients: Sequence[Maybe]) -> Plan:
    layout = problem.layout
    if layout.has_few_outputs:
        is_dense = (
            sum(layout.densities) * layout.outputs <= card.limits["histogram"] * layout.levels
        )
    else:
        is_dense = _is_dense(card, problem, "dot_weight")
    rows, pixels = problem.signals.all
    if is_dense or not gradients[0] or rows <= ROWS_NOT_WORTH_SORTING or pixels > LONGEST_SORT:
        return _dense_plan(card, problem, gradients)
    for_weight = _runs_plan(card, problem, gradients[0])
    for_rest = _dense_plan(card, problem, (None, *gradients[1:])) if any(gradients[1:]) else None

    def run(*tensors: Tensor) -> None:
        for_weight(*tensors[:5], None, None)
        if for_rest:
            for_rest(*tensors[:4], None, *tensors[5:])

    return run


def _dense_plan(card: Card, problem: Problem, gradients: Sequence[Maybe]) -> Plan:
    weight, base, bias = map(bool, gradients)
    if problem.layout.has_few_outputs:
        kernel, fit = histogram.histogram_weight, fitting.histogram_weight(card, problem, weight)
    else:
        kernel, fit = dot.dot_weight, fitting.dot_weight(card, problem, weight, base, bias)
    rows, block_rows = problem.signals.all.rows, fit.problem.layout.block_rows
    # How many programs a multiprocessor holds at once, which their registers decide.
    if kernel is dot.dot_weight:
        resident = 4 if fit.is_small else 1
    else:
        resident = 4 if fit.problem.layout.block_bases * problem.layout.outputs > 16 else 8
    splits = _splits(resident * card.multiprocessors // fit.programs, rows, block_rows, gradients)
    steps = blocks(rows, splits * block_rows)
    splits = blocks(rows, steps * block_rows)

    def fill(fit: Fit, split_stride: int) -> Plan:
        return _launch(kernel, fit, loop_bound(steps), split_stride, splits=splits)

    return _summed(fill, fit, splits, gradients)


def _runs_plan(card: Card, problem: Problem, grad_weight: Description) -> Plan:
    fit, gradients = fitting.runs_weight(card, problem), (grad_weight, None, None)
    layout, pixels = fit.problem.layout, problem.signals.all.pixels
    at_once = max(1, min(layout.channels, MOST_SORTED // (pixels * layout.levels)))
    # Enough splits to fill the card even if all of a channel's values fall in one chunk.
    busy = at_once * fit.programs // layout.chunks
    splits = _splits(4 * card.multiprocessors // busy, pixels, layout.block_rows, gradients)
    # The sort makes a pass for each byte of a key.
    key_dtype = torch.int16 if max(layout.densities) < 2**15 - 1 else torch.int32
    locating = problem.changed(block_edges=min(8, 1 << (at_once - 1).bit_length()), block_rows=128)

    def fill(fit: Fit, split_stride: int) -> Plan:
        batches = []
        for first in range(0, layout.channels, at_once):
            count = min(at_once, layout.channels - first)
            grid = blocks(count, locating.layout.block_edges) * blocks(pixels, 128), 1
            find = Launch(runs.find_cells, grid, 4, 1, first, count, *locating.arguments)
            batch = fit._replace(programs=fit.programs * count)
            add = _launch(runs.runs_weight, batch, first, split_stride, splits=splits)
            batches.append((count, find, add))

        def run(bounds: Tensor, x: Tensor, scale: Tensor, grad: Tensor, *results: Tensor) -> None:
            for count, find, add in batches:
                cells = x.new_empty((count * layout.levels, pixels), dtype=key_dtype)
                find(bounds, x, cells)
                add(bounds, x, scale, grad, *cells.sort(stable=True), results[0])

        return run

    return _summed(fill, fit, splits, gradients)


def _sizes(gradients: Sequence[Maybe]) -> list[int]:
    return [math.prod(each[0]) if each else 0 for each in gradients]


def _splits(wanted: int, rows: int, block_rows: int, gradients: Sequence[Maybe]) -> int:
    affordable = MOST_PARTIALS // sum(_sizes(gradients))
    return max(1, min(wanted, affordable, fitting.most_splits(rows, block_rows)))


def _summed(
    make_fill: Callable[[Fit, int], Plan], fit: Fit, splits: int, gradients: Sequence[Maybe]
) -> Plan:
    """Lets a single split write the gradients, and adds the results of several."""
    if splits == 1:
        return make_fill(fit, 0)
    base_start, bias_start, end = itertools.accumulate(_sizes(gradients))
    layout, split_stride = fit.problem.layout, blocks(end, 16) * 16
    shifted = fit.problem.changed(
        base=dataclasses.replace(layout.base, start=base_start),
        bias=dataclasses.replace(layout.bias, start=bias_start),
    )
    fill = make_fill(fit._replace(problem=shifted), split_stride)
    block_splits, block = (32, 32) if splits > 16 else (2, 512)
    sizes = (loop_bound(splits), split_stride, base_start, bias_start, end, block_splits, block)
    add = Launch(partials.add_partials, (blocks(end, block), 1), 4, 1, *sizes)
    dtype = torch.float64 if layout.real == tl.float64 else torch.float32

    def run(bounds: Tensor, x: Tensor, scale: Tensor, grad: Tensor, *results: Tensor) -> None:
        sums = x.new_empty(splits * split_stride, dtype=dtype)
        fill(bounds, x, scale, grad, *[None if each is None else sums for each in results])
        add(sums, *results)

    return run
