"""Cases that between them reach every CUDA kernel."""

import torch

from conformance import Case

BF16, F16, F64 = torch.bfloat16, torch.float16, torch.float64
CONV = {"size": (9, 8), "kernel": (3, 2), "stride": (1, 2), "padding": (1, 1), "dilation": (2, 1)}
POINTWISE = {"size": (150,), "kernel": (1,), "stride": (1,), "padding": (0,), "dilation": (1,)}
GATHER = "gather_forward<float> gather_input_gradient<float> sorted_runs<float>"
SLABS = "slab_forward<float> slab_input_gradient<float> sorted_runs<float>"
HALF_SLABS = "slab_forward<__nv_bfloat16> slab_input_gradient<__nv_bfloat16> add_parts<float>"
PLAIN_COLUMNS = "column_forward<true> column_backward<true>"

# Each case, and kernels that it reaches on a card with one multiprocessor.
PATHS = {
    "small": (Case(), GATHER),
    "float64": (Case(rows=2500, inputs=1, dtype=F64), "sorted_runs<double> add_parts<double>"),
    "float64 conv": (
        Case(rows=3, dtype=F64, **CONV),
        "gather_forward<double> gather_input_gradient<double> relayout<double>",
    ),
    "slabs": (Case(rows=150, inputs=11, outputs=40), SLABS),
    "long slabs": (Case(rows=1100, inputs=4, outputs=36, densities=(512,)), SLABS),
    "shared edges": (Case(rows=70, inputs=45, outputs=10), f"{SLABS} add_parts<float>"),
    "many inputs": (Case(rows=130, inputs=75, outputs=8), f"{SLABS} relayout<float>"),
    "bfloat16 slabs": (Case(rows=300, inputs=18, outputs=72, dtype=BF16), HALF_SLABS),
    "float16 slabs": (Case(rows=150, inputs=5, outputs=33, dtype=F16), SLABS),
    "grouped slabs": (Case(rows=90, inputs=3, outputs=38, groups=3, strided=True), SLABS),
    "conv slabs": (Case(rows=4, inputs=3, outputs=36, groups=2, **CONV), SLABS),
    "bfloat16 conv": (Case(rows=4, inputs=2, outputs=40, dtype=BF16, **CONV), HALF_SLABS),
    "slab too long": (Case(rows=400, inputs=2, outputs=24, densities=(1200,)), GATHER),
    "many chunks": (Case(rows=4500, inputs=1, outputs=6, crowded=True), SLABS),
    "long chunks": (Case(rows=4500, inputs=1, outputs=6, densities=(200,)), SLABS),
    "many tiles": (Case(rows=40, inputs=9, outputs=270), SLABS),
    "gradient in parts": (Case(rows=701, inputs=1, outputs=101), f"{SLABS} relayout<float>"),
    "one output": (Case(rows=300, inputs=40, outputs=1, densities=(32,)), PLAIN_COLUMNS),
    "narrow strip": (
        Case(rows=2100, inputs=3, outputs=1, densities=(4, 8, 16), extrapolation="constant"),
        f"{PLAIN_COLUMNS} add_parts<float>",
    ),
    "one output, bfloat16": (Case(rows=200, inputs=20, outputs=1, dtype=BF16), PLAIN_COLUMNS),
    "few outputs": (
        Case(rows=90, inputs=35, outputs=3, per_feature=True),
        "column_forward<false> column_backward<false>",
    ),
    "few outputs, fine grid": (Case(rows=300, inputs=2, outputs=2, densities=(3000,)), GATHER),
    "activation": (Case(rows=70, inputs=1, outputs=1, groups=37), "column_backward<true>"),
    "activation, channels first": (
        Case(rows=3, inputs=1, outputs=1, groups=3, **POINTWISE),
        "column_backward<false>",
    ),
    "depthwise": (
        Case(rows=3, inputs=1, outputs=2, groups=3, **CONV),
        "column_backward<false> gather_input_gradient<float>",
    ),
}

# Large enough that a full-sized card takes the kernels meant for each.
LARGE = {
    "small K": Case(rows=3001, inputs=190, outputs=136),
    "large K": Case(rows=3001, inputs=24, outputs=136, densities=(512,), crowded=True),
    "one output": Case(rows=20011, inputs=40, outputs=1, densities=(32,)),
    "convolution": Case(rows=130, inputs=6, outputs=40, **CONV),
}
# Just enough for the same, since compute-sanitizer is slow.
FEWEST_ROWS = {"small K": 130, "large K": 700, "one output": 3000, "convolution": 50}
