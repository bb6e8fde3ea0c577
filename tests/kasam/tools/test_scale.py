import pytest
import torch
from torch.profiler import profile

import kasam


@pytest.mark.parametrize(
    "tool",
    [kasam.fit_range, kasam.out_of_range, lambda layer, x: kasam.prune(layer, 0.01, x)],
    ids=["fit_range", "out_of_range", "prune"],
)
def test_no_tensor_is_batch_by_features_by_bases(tool):
    layer, x = kasam.SplineLinear(64, 4, grid_size=29), torch.randn(8192, 64)
    with profile(profile_memory=True) as recorded:
        tool(layer, x)
    largest = max(event.self_cpu_memory_usage for event in recorded.events())
    assert 0 < largest <= x.nbytes * layer.num_basis / 4
