"""Every private torch name that the packages use. Each has a test."""

from typing import Any

import torch
from torch import Tensor
from torch._C import _functorch
from torch.autograd import forward_ad

_PLAIN_TYPES = (Tensor, torch.nn.Parameter)
_FUSED_TRANSFORMS = (_functorch.TransformType.Grad, _functorch.TransformType.Vmap)

assert_async = torch._assert_async
any_autocast_enabled = torch._C._is_any_autocast_enabled
is_transforming = torch._C._are_functorch_transforms_active
is_batched = _functorch.is_legacy_batchedtensor  # by `is_grads_batched`
is_jit_tracing = torch._C._is_tracing
_has_storage = torch._C._has_storage
_dispatch_mode_count = torch._C._len_torch_dispatch_stack


def is_forward_mode() -> bool:
    """Whether a forward-mode AD level is open."""
    return forward_ad._current_level >= 0


def transforms_can_run_fused() -> bool:
    """Whether the active `torch.func` transforms are all `vmap` or reverse mode."""
    return all(each.key() in _FUSED_TRANSFORMS for each in _functorch.get_interpreter_stack())


def are_plain(tensors: tuple[Tensor | None, ...]) -> bool:
    """Whether a kernel may use these tensors' memory without PyTorch's dispatcher."""
    for tensor in tensors:
        if tensor is not None and not (
            type(tensor) in _PLAIN_TYPES and _has_storage(tensor) and not tensor.is_neg()
        ):
            return False
    return not _dispatch_mode_count()


def is_readable(tensor: Tensor) -> bool:
    """Whether Python can look at the values without a device sync or a broken trace."""
    return not torch.compiler.is_compiling() and tensor.is_cpu and are_plain((tensor,))


def is_synchronized_by_ddp(parameter: Tensor) -> bool:
    """Whether a DistributedDataParallel that reduces this gradient is in its forward pass."""
    wrapper = torch.nn.parallel.DistributedDataParallel._active_ddp_module
    return (
        wrapper is not None
        and parameter.requires_grad
        and any(parameter is each for each in wrapper._module_parameters)
    )


def will_use_gradient(node: Any) -> bool:
    """Whether the running backward pass goes on to `node`, a graph node or None."""
    if node is None:
        return False
    try:
        return torch._C._will_engine_execute_node(node)
    except RuntimeError:
        # Raised for a leaf that `autograd.grad` was asked for, and outside the engine.
        return True


def forget_parameter_count(optimizer: torch.optim.LBFGS) -> None:
    """Has L-BFGS count its parameters' elements again."""
    optimizer._numel_cache = None
