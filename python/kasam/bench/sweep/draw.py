"""Draws a trial from a seed."""

import dataclasses
import math
import random
from typing import Any

import torch

from kasam.bench.cases import LAYOUTS, VALUES, Case
from kasam.bench.modes import MODES
from kasam.models.kara import DECODER_WIDTH
from kasam_ops.spec import EXTRAPOLATIONS, MAX_ORDER

# Each is a model, whether it convolves, and whether it is called as a function.
_INTERFACES = (
    ("layer", False, False),
    ("layer", True, False),
    ("activation", False, False),
    ("sam", False, False),
    ("layer", False, True),
    ("kasam", False, False),
    ("layer", False, False),
    ("layer", True, True),
    ("activation", False, True),
    ("layer", False, False),
    ("kara", False, False),
)
# Their number and the interfaces' have no common factor, so consecutive trials meet every pair.
_MODES = (*MODES, "training", "inference")
_DTYPES = {torch.float32: 5, torch.float64: 1, torch.bfloat16: 1, torch.float16: 1}


@dataclasses.dataclass(frozen=True)
class Trial:
    """`threads` and `instruction_set` matter only on the CPU."""

    number: int
    case: Case
    mode: str
    threads: int
    instruction_set: str | None


def draw(seed: int, number: int, instruction_sets: tuple[str, ...], scale: float = 1) -> Trial:
    """Trial `number` of a seed's sequence. `scale` multiplies the largest size of a case."""
    rng = random.Random(f"{seed} {number}")
    model, convolves, functional = _INTERFACES[number % len(_INTERFACES)]
    mode = _MODES[number % len(_MODES)]
    if mode == "sparse" and (convolves or functional or model in ("activation", "kara")):
        mode = "training"
    dtype = rng.choices(list(_DTYPES), list(_DTYPES.values()))[0]
    options: dict[str, Any] = {
        "model": model,
        "functional": functional,
        "order": rng.choice([*range(MAX_ORDER + 1), 3, 3, 3]),
        "extrapolation": "fade" if model == "kara" else rng.choice(EXTRAPOLATIONS),
        "values": rng.choice(VALUES),
        "layout": rng.choice([*LAYOUTS, "contiguous"]),
        "dtype": torch.float32 if mode == "autocast" else dtype,
    }
    threads, share = rng.choice((1, 2)), rng.random()
    instruction_set = (
        instruction_sets[int(share * len(instruction_sets))] if instruction_sets else None
    )
    # Most shapes that fit are tiny, so two trials in three have a floor.
    least = rng.choice((0, scale / 30, scale / 30))
    while True:
        case = Case(**_shape(rng, model, convolves, options["order"]), **options)
        if least <= _size(case, mode) <= scale:
            return Trial(number, case, mode, threads, instruction_set)
        least, scale = least / 1.0001, scale * 1.0001  # in case no shape fits


def _between(rng: random.Random, least: int, most: int) -> int:
    """Every power of ten is as likely."""
    return min(most, int(math.exp(rng.uniform(math.log(least), math.log(most + 1)))))


def _shape(rng: random.Random, model: str, convolves: bool, order: int) -> dict[str, Any]:
    shape: dict[str, Any] = {
        "batch": _between(rng, 1, 10**6),
        "inputs": _between(rng, 1, 4096),
        "outputs": _between(rng, 1, 4096),
        "num_basis": _between(rng, max(4, order + 1), 4096),
    }
    if model == "activation":
        shape["outputs"] = shape["inputs"]
    if model == "kara":
        size: tuple[int, ...] = (_between(rng, 4, 64), _between(rng, 4, 64))
        # Batch normalisation needs a few images.
        shape |= {"batch": _between(rng, 8, 4096), "inputs": rng.choice((1, 3)), "size": size}
        shape["outputs"] = _between(rng, 2, 64)
    if convolves:
        axes = rng.choice((1, 2, 2, 3))
        kernel = rng.choice((1, 2, 3, 3, 4, 5, 7)[: 7 if axes < 3 else 4])
        size = tuple(_between(rng, kernel, (4096, 128, 32)[axes - 1]) for _ in range(axes))
        groups = rng.choice((1, 1, 1, _between(rng, 2, 256)))
        shape |= {"size": size, "kernel": kernel, "padding": kernel // 2, "groups": groups}
        shape |= {name: -(-shape[name] // groups) * groups for name in ("inputs", "outputs")}
        shape["stride"] = rng.choice((1, 1, 2))
    return shape


def _size(case: Case, mode: str) -> float:
    """At 1, the best baseline takes up to a second and a few hundred MiB on a small machine."""
    values, edges = math.prod(case.input_shape), case.edges
    weights = case.inputs // case.groups * case.kernel ** len(case.size) * case.outputs
    if case.model != "layer":
        weights = _edges_of_model(case)
        edges = case.batch * weights * (4 if case.size else 1)
    # Only the dense basis can convolve. Elsewhere a gather takes over as K grows.
    bases = case.num_basis if case.size else min(case.num_basis, 32)
    copies = case.batch if mode == "per-sample-gradients" else 1
    # Stock operators are slow in 16 bits unless the processor has instructions for them.
    slowness = 8 if mode == "autocast" or case.dtype.itemsize == 2 else 1
    if not MODES[mode].first_order:
        slowness *= 4
    return max(
        slowness * edges * bases / 2**31,
        values * bases / 2**24,
        math.prod(case.output_shape) / 2**23,
        copies * weights * case.num_basis / 2**24,
    )


def _edges_of_model(case: Case) -> int:
    """Roughly, and without building it."""
    if case.model == "kara":
        pixels = math.prod(case.input_shape[1:])
        return (pixels + case.outputs) * DECODER_WIDTH + pixels * case.outputs
    if case.model == "kasam":
        return case.inputs * (2 * case.inputs + 3 * case.outputs) + case.outputs
    return case.inputs * (1 if case.model == "activation" else case.outputs)
