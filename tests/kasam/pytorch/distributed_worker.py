"""One rank under torchrun: trains every layer on its share of a batch, and saves what it found."""

import sys

import torch
import torch.distributed as dist
from torch.distributed.fsdp import MixedPrecisionPolicy, fully_shard
from torch.nn.parallel import DistributedDataParallel

import kasam
from launching import leave_group
from public_layers import LAYERS, training_results

# These start from a ramp, which is not sharded.
WITHOUT_BASE = {
    "ramp": lambda: kasam.SplineActivation(3, base_activation=None),
    "random slopes": lambda: kasam.SplineLinear(3, 2, grid_size=50, base_activation=None),
}


def train(module, x):
    """Two steps, each with two forward passes before the backward one."""
    optimizer = torch.optim.SGD(module.parameters(), lr=0.1)
    for _ in range(2):
        optimizer.zero_grad()
        sum(module(half).square().mean() for half in (x[::2], x[1::2])).backward()
        optimizer.step()
    return [each.detach() for each in module.parameters()]


def penalty(module, gather=list):
    """`sparsity_loss` and its gradients."""
    loss = kasam.sparsity_loss(module)
    loss.backward()
    grads = [each.grad for each in module.parameters() if each.grad is not None]
    return [loss.detach(), *gather(grads)]


def gathered(shards):
    return [each.full_tensor() for each in shards]


def sharded_from_meta(construct, mesh):
    with torch.device("meta"):
        module = construct()
    fully_shard(module, mesh=mesh).to_empty(device="cpu")
    module.reset_parameters()
    return module


def run_layer(layer, mesh):
    x = layer.batch(8).chunk(2)[dist.get_rank()]
    mixed = MixedPrecisionPolicy(param_dtype=torch.bfloat16, reduce_dtype=torch.float32)
    in_bfloat16 = fully_shard(layer.build(torch.float32), mesh=mesh, mp_policy=mixed)
    return {
        # Ranks that start apart must take the first one's weights.
        "ddp": train(DistributedDataParallel(layer.build(seed=dist.get_rank())), x),
        "fsdp": gathered(train(fully_shard(layer.build(), mesh=mesh), x)),
        "fsdp in bfloat16": gathered(train(in_bfloat16, x.float())),
        "fsdp penalty": penalty(fully_shard(layer.build(), mesh=mesh), gathered),
        "fsdp from meta": sharded_from_meta(layer.construct, mesh)(x.float()).detach(),
        "same seed": training_results(layer.build(torch.float32), layer.batch(200, torch.float32)),
    }


def sparse_refusal():
    try:
        DistributedDataParallel(kasam.SAM(2, sparse=True))(torch.rand(3, 2)).sum().backward()
    except RuntimeError as error:
        return str(error)
    return "accepted"


def main(path):
    dist.init_process_group("gloo")
    mesh = dist.init_device_mesh("cpu", (2,))
    results = {name: run_layer(layer, mesh) for name, layer in LAYERS.items()}
    results["sparse ddp"] = sparse_refusal()
    for name, construct in WITHOUT_BASE.items():
        results[name] = gathered(sharded_from_meta(construct, mesh).parameters())[0].detach()
    torch.save(results, f"{path}/{dist.get_rank()}.pt")
    leave_group()


if __name__ == "__main__":
    main(sys.argv[1])
