"""The shared cases on the "torch" back end and on every build of the C++ kernels."""

import dataclasses

import pytest

import conformance
from kasam_ops.backends import cpu
from kasam_ops.checks import DTYPES


@pytest.fixture(params=[None, *cpu.instruction_sets()], ids=lambda n: f"cpu-{n}" if n else "torch")
def fused(request):
    """The name of a back end, with the instruction set chosen."""
    if request.param is None:
        yield "torch"
        return
    fastest = cpu.instruction_set()
    cpu.set_instruction_set(request.param)
    yield "cpu"
    cpu.set_instruction_set(fastest)


@pytest.mark.parametrize("dtype", DTYPES, ids=str)
@pytest.mark.parametrize(
    ("make_case", "count"),
    [(conformance.random_case, 24), (conformance.random_conv_case, 10)],
    ids=["linear", "conv"],
)
def test_random_cases(fused, dtype, make_case, count):
    first_seed = 1000 * DTYPES.index(dtype)
    for seed in range(first_seed, first_seed + count):
        case = dataclasses.replace(make_case(seed), dtype=dtype)
        # Half precision rounds between the two passes, which the tolerance does not allow for.
        conformance.check(case, fused, second_order=dtype.itemsize > 2 and seed % 3 == 0)


@pytest.mark.parametrize(
    "case",
    [
        conformance.Case(rows=1, inputs=40, outputs=130),
        conformance.Case(rows=3001, inputs=2, outputs=1, densities=(32,), crowded=True),
        conformance.Case(rows=300, inputs=33, outputs=67, crowded=True),
        conformance.Case(rows=40, inputs=1, outputs=1, groups=37),
        conformance.Case(rows=40, outputs=20, densities=(1000,), dtype=DTYPES[1]),
    ],
    ids=["one row", "many rows", "crowded", "elementwise", "fine grid"],
)
def test_extreme_shapes(fused, case):
    conformance.check(case, fused)
