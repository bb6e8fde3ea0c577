"""Two gloo processes against one. This file is also the program that the two run."""

import subprocess
import sys

import pytest
import torch
import torch.distributed as dist
from torch.nn.parallel import DistributedDataParallel

import kasam
from launching import child_environment, leave_group
from tool_cases import assert_unchanged, snapshot, stack, train


def check_rank(rank, store):
    dist.init_process_group("gloo", f"file://{store}", rank=rank, world_size=2)
    torch.manual_seed(0)
    x = torch.randn(60, 3).double().sort(0).values
    for split in (20, 0):
        model, alone = stack(3, 4, 2), stack(3, 4, 2)
        alone.load_state_dict(model.state_dict())
        wrapped, own = DistributedDataParallel(model), x.tensor_split([split])[rank]
        kasam.fit_range(wrapped, own)
        kasam.fit_range(alone, x, sync=False)
        torch.testing.assert_close(model.state_dict(), alone.state_dict())
        assert_same_on_both(model)

    before, spoiled = snapshot(model), x.clone()
    spoiled[0, 1] = torch.nan if rank else 0
    with pytest.raises(ValueError, match="NaN in feature 1"):
        kasam.fit_range(wrapped, spoiled)
    with pytest.raises(ValueError, match="wrap that again"):
        kasam.refine(wrapped)
    assert_unchanged(model, before)
    # The wrapper would not average the new weights' gradients.
    with pytest.raises(ValueError, match="wrap that again"):
        kasam.replace_linear(DistributedDataParallel(torch.nn.Linear(1, 1)))

    own = x.chunk(2)[rank]
    pruned = kasam.prune(wrapped, 0.3, own, remove_units=False)
    assert 0 < pruned.edges_after < pruned.edges_before
    optimizer = torch.optim.Adam(model.parameters())
    train(wrapped, optimizer, own)
    kasam.refine(model, optimizer=optimizer)
    train(DistributedDataParallel(model), optimizer, own)
    assert_same_on_both(model)
    leave_group()


def assert_same_on_both(model):
    states = [None, None]
    dist.all_gather_object(states, model.state_dict())
    torch.testing.assert_close(*states, rtol=0, atol=0)


def test_ranks_agree(tmp_path):
    commands = [[sys.executable, __file__, str(rank), tmp_path / "store"] for rank in range(2)]
    ranks = [subprocess.Popen(command, env=child_environment()) for command in commands]
    try:
        assert [rank.wait(timeout=300) for rank in ranks] == [0, 0]
    finally:
        for rank in ranks:
            rank.kill()


if __name__ == "__main__":
    check_rank(int(sys.argv[1]), sys.argv[2])
