"""One rank under torchrun: trains every layer on its share of a batch, and saves what it found."""

import sys

import torch
import torch.distributed as dist
from torch.distributed.fsdp import MixedPrecisionPolicy, fully_shard
from torch.nn.parallel import DistributedDataParallel

import kasam
from public_layers import LAYERS


def train(module, x):
    """Two steps, each with two forward passes before the backward one."""
    optimizer = torch.optim.SGD(module.parameters(), lr=0.1)
    for _ in range(2):
        optimizer.zero_grad()
        sum(module(half).square().mean() for half in (x[::2], x[1::2])).backward()
        optimizer.step()
    return [each.detach() for each in module.parameters()]


def gathered(shards):
    return [each.full_tensor() for each in shards]


def run_layer(layer, mesh):
    x = layer.batch(8).chunk(2)[dist.get_rank()]
    mixed = MixedPrecisionPolicy(param_dtype=torch.bfloat16, reduce_dtype=torch.float32)
    in_bfloat16 = fully_shard(layer.build(torch.float32), mesh=mesh, mp_policy=mixed)
    with torch.device("meta"):
        deferred = layer.construct()
    fully_shard(deferred, mesh=mesh).to_empty(device="cpu")
    deferred.reset_parameters()
    return {
        # Ranks that start apart must take the first one's weights.
        "ddp": train(DistributedDataParallel(layer.build(seed=dist.get_rank())), x),
        "fsdp": gathered(train(fully_shard(layer.build(), mesh=mesh), x)),
        "fsdp in bfloat16": gathered(train(in_bfloat16, x.float())),
        "fsdp from meta": deferred(x.float()).detach(),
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
    torch.save(results, f"{path}/{dist.get_rank()}.pt")
    dist.destroy_process_group()


if __name__ == "__main__":
    main(sys.argv[1])
