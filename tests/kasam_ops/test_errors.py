"""Bad arguments get an error that names what was given and what was expected."""

import math
import re

import numpy as np
import pytest
import torch

from kasam_ops import reference, spline_activation, spline_basis, spline_conv, spline_linear
from kasam_ops.backends import cpu

ones = torch.ones
INVALID_RANGE = "grid_range must be finite with lo < hi, got"


def rows(*cases):
    return pytest.mark.parametrize(
        ("change", "error", "message"), cases, ids=[case[2][-60:] for case in cases]
    )


def assert_refuses(function, arguments, error, message):
    with pytest.raises(error, match=re.escape(message)):
        function(**arguments)


VALID = {
    spline_linear: {"x": ones(4, 3), "weight": ones(3, 8, 2)},
    spline_activation: {"x": ones(4, 3), "weight": ones(3, 8)},
    spline_conv: {"x": ones(1, 3, 5, 5), "weight": ones(3, 2, 2, 8, 6)},
    spline_basis: {"x": ones(4, 3), "num_basis": 8},
    reference.dense_basis: {"x": ones(4, 3), "num_basis": 8},
}


@rows(
    ({"x": [1.0]}, TypeError, "x must be a tensor, got list"),
    ({"x": ones(4, 3).long()}, TypeError, "torch.float16), got torch.int64"),
    ({"x": ones(4, 3).cfloat()}, TypeError, "got torch.complex64"),
    ({"x": ones(4, 3).to_sparse()}, TypeError, "x must be a dense tensor, got a torch.sparse_coo"),
    ({"spline_order": 6}, ValueError, "spline_order must be from 0 to 5, got 6"),
    ({"spline_order": -1}, ValueError, "spline_order must be from 0 to 5, got -1"),
    ({"spline_order": 3.0}, TypeError, "spline_order must be an integer, got 3.0"),
    ({"spline_order": True}, TypeError, "spline_order must be an integer, got True"),
    ({"spline_order": ones(())}, TypeError, "spline_order must be an integer, got tensor(1.)"),
    ({"spline_order": np.arange(2)}, TypeError, "must be an integer, got array([0, 1])"),
    ({"derivative": -1}, ValueError, "derivative must be at least 0, got -1"),
    ({"extrapolation": "clamp"}, ValueError, "'linear', 'periodic'), got 'clamp'"),
    ({"grid_range": 1.0}, ValueError, "grid_range must be a pair (lo, hi), got 1.0"),
    ({"grid_range": ones(())}, ValueError, "must be a pair (lo, hi), got tensor(1.)"),
    ({"grid_range": (0, 1, 2)}, ValueError, "must be a pair (lo, hi), got (0, 1, 2)"),
    ({"grid_range": {0, 1}}, ValueError, "must be a pair (lo, hi), got {0, 1}"),
    ({"grid_range": (0, None)}, TypeError, "must hold numbers or tensors, got (0, None)"),
    ({"grid_range": ("0", "1")}, TypeError, "must hold numbers or tensors, got ('0', '1')"),
    ({"grid_range": (1, 1)}, ValueError, f"{INVALID_RANGE} (1, 1)"),
    ({"grid_range": (2.0, 1.0)}, ValueError, f"{INVALID_RANGE} (2.0, 1.0)"),
    ({"grid_range": (0, math.inf)}, ValueError, f"{INVALID_RANGE} (0, inf)"),
    ({"grid_range": (math.nan, 1)}, ValueError, f"{INVALID_RANGE} (nan, 1)"),
    ({"grid_range": (-1e308, 1e308)}, ValueError, f"{INVALID_RANGE} (-1e+308, 1e+308)"),
    ({"grid_range": (0, torch.tensor([1, 0, 1]))}, ValueError, "got (0.0, 0.0) for feature 1"),
    ({"grid_range": (0, ones(3) * math.nan)}, ValueError, "got (0.0, nan) for feature 0"),
    ({"grid_range": (0, ones(4))}, ValueError, "for each of 3 features, got shape (4,)"),
    ({"grid_range": (0, ones(3, requires_grad=True))}, ValueError, "gets no gradient"),
)
def test_arguments_that_every_op_takes(change, error, message):
    for function, arguments in VALID.items():
        assert_refuses(function, arguments | change, error, message)


@rows(
    ({"x": ones(4, 5)}, ValueError, "expected 3 input features, got 5"),
    ({"x": ones(2, 4, 6)}, ValueError, "expected 3 input features, got 6"),
    ({"x": ones(())}, ValueError, "x must have a last axis of features, got a scalar"),
    ({"x": ones(4, 3).double()}, TypeError, "torch.float64, but weight has dtype torch.float32"),
    ({"x": ones(4, 3, device="meta")}, ValueError, "x is on meta, but weight is on cpu"),
    ({"weight": None}, TypeError, "weight must be a tensor, got NoneType"),
    ({"weight": ones(3, 8)}, ValueError, "weight must have shape [I, K, O], got (3, 8)"),
    ({"weight": ones(3, 3, 2)}, ValueError, "order 3 needs from 4 to 16777216 bases, got 3"),
    ({"weight": ones(1).expand(3, 2**24 + 1, 2)}, ValueError, "16777216 bases, got 16777217"),
    ({"base_weight": ones(3, 2)}, ValueError, "base_weight must have shape (2, 3), got (3, 2)"),
    ({"base_weight": ones(2, 3).half()}, TypeError, "but base_weight has dtype torch.float16"),
    ({"bias": ones(3)}, ValueError, "bias must have shape (2,), got (3,)"),
    ({"bias": ones(2, device="meta")}, ValueError, "x is on cpu, but bias is on meta"),
    ({"bias": True}, TypeError, "bias must be a tensor, got bool"),
    ({"num_basis": (4, 5)}, ValueError, "(4, 5) needs 9 bases in all, but the weight has 8"),
    ({"num_basis": 9}, ValueError, "(9,) needs 9 bases in all, but the weight has 8"),
    ({"num_basis": (3, 5)}, ValueError, "num_basis must be from 4 to 16777216, got 3"),
    ({"num_basis": (4,) * 33}, ValueError, "num_basis takes at most 32 densities, got 33"),
    ({"groups": 0}, ValueError, "groups must be at least 1, got 0"),
    ({"groups": 3, "x": ones(4, 9)}, ValueError, "2 outputs do not divide into 3 groups"),
)
def test_linear(backend, change, error, message):
    assert_refuses(spline_linear, VALID[spline_linear] | change, error, message)


def test_a_nested_tensor_is_refused():
    x = torch.nested.nested_tensor([ones(2, 3), ones(1, 3)], layout=torch.jagged)
    with pytest.raises(TypeError, match="x must be a dense tensor, got a nested one"):
        spline_linear(x, ones(3, 8, 2))


def test_the_base_term_has_a_highest_derivative():
    arguments = VALID[spline_linear] | {"base_weight": ones(2, 3), "derivative": 17}
    assert_refuses(spline_linear, arguments, ValueError, "derivatives up to order 16, got 17")


@rows(
    ({"x": ones(4, 5)}, ValueError, "expected 3 features along axis -1, got 5"),
    ({"x": ones(())}, ValueError, "x must have an axis -1 of features, got shape ()"),
    ({"weight": ones(3, 8, 1)}, ValueError, "weight must have shape [C, K], got (3, 8, 1)"),
    ({"weight": ones(0, 8)}, ValueError, "the number of features must be at least 1, got 0"),
)
def test_activation(change, error, message):
    assert_refuses(spline_activation, VALID[spline_activation] | change, error, message)


@rows(
    ({"x": ones(1, 4, 5, 5)}, ValueError, "expected 3 input channels, got 4"),
    ({"x": ones(3, 5)}, ValueError, "4 axes, or 3 without a batch, got shape (3, 5)"),
    ({"x": ones(1, 3, 5, 1)}, ValueError, "(1, 1) does not fit an input of size (5, 1)"),
    ({"dilation": 5}, ValueError, "size (2, 2) with dilation (5, 5) does not fit"),
    ({"weight": ones(3, 8, 6)}, ValueError, "with 1 to 3 kernel axes, got (3, 8, 6)"),
    ({"weight": ones(3, 0, 2, 8, 6)}, ValueError, "a kernel of size (0, 2)"),
    ({"base_weight": ones(6, 3)}, ValueError, "must have shape (6, 3, 2, 2), got (6, 3)"),
    ({"stride": 0}, ValueError, "stride must be at least 1, got 0"),
    ({"stride": 2**63 - 1}, ValueError, f"stride must be at most 2147483647, got {2**63 - 1}"),
    ({"stride": (1, 1, 1)}, ValueError, "must be one integer or 2 of them, got (1, 1, 1)"),
    ({"dilation": 1.5}, TypeError, "dilation must be an integer, got 1.5"),
    ({"padding": -1}, ValueError, "padding must be at least 0, got -1"),
    ({"padding": "full"}, ValueError, "padding must be integers, 'valid' or 'same', got 'full'"),
    ({"padding": "same", "stride": 2}, ValueError, "padding='same' needs a stride of 1, got 2"),
)
def test_convolution(change, error, message):
    assert_refuses(spline_conv, VALID[spline_conv] | change, error, message)


@rows(
    ({"num_basis": 3}, ValueError, "spline_order 3 needs from 4 to 16777216 bases, got 3"),
    ({"num_basis": 0}, ValueError, "num_basis must be at least 1, got 0"),
    ({"num_basis": 8.0}, TypeError, "num_basis must be an integer, got 8.0"),
)
def test_basis(change, error, message):
    for function in (spline_basis, reference.dense_basis):
        assert_refuses(function, VALID[function] | change, error, message)


@pytest.mark.skipif(not cpu.instruction_sets(), reason="the C++ kernels are not built")
def test_a_hook_that_changes_a_saved_dtype_cannot_reach_a_kernel():
    x = torch.rand(3, 2, dtype=torch.float64, requires_grad=True)
    weight = torch.rand(2, 8, 4, dtype=torch.float64)
    with torch.autograd.graph.saved_tensors_hooks(
        lambda saved: saved.float() if saved.dim() == 3 else saved, lambda packed: packed
    ):
        y = spline_linear(x, weight)
    with pytest.raises(RuntimeError, match="float64 mixed with another dtype"):
        y.sum().backward()
