"""Every private torch name that the packages use. Each has a test."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch._C import _functorch
from torch.autograd import forward_ad

PLAIN_TYPES = (Tensor, torch.nn.Parameter)
_PRE_DISPATCH = torch._C.DispatchKey.PreDispatch
_Kind = _functorch.TransformType

assert_async = torch._assert_async
# `torch.compiler.disable`, without importing the compiler until the function is called.
never_compiled = torch._disable_dynamo
# A Function that `torch.func` leaves to one level of its stack.
SingleLevelFunction = torch.autograd.function._SingleLevelFunction
below_autograd = torch._C._AutoDispatchBelowAutograd
any_autocast_enabled = torch._C._is_any_autocast_enabled
is_transforming = torch._C._are_functorch_transforms_active
is_batched = _functorch.is_legacy_batchedtensor  # by `is_grads_batched`
is_jit_tracing = torch._C._is_tracing
_TensorGuards: Any = torch._C._dynamo.guards.TensorGuards
_has_storage = torch._C._has_storage
_is_key_included = torch._C._dispatch_tls_is_dispatch_key_included
_dispatch_mode_count = torch._C._len_torch_dispatch_stack


def is_exporting() -> bool:
    """`torch.compiler.is_exporting`, which torch 2.11 takes for True in any compiled function.

    The flag behind it tells the two apart there. Torch 2.16 has no such flag, and needs none.
    """
    return torch.compiler.is_exporting() and getattr(torch.compiler, "_is_exporting_flag", True)


def is_forward_mode() -> bool:
    """Whether a forward-mode AD level is open."""
    return forward_ad._current_level >= 0


def tangent_of(tensor: Tensor) -> Tensor | None:
    """`forward_ad.unpack_dual(tensor).tangent`, in a fraction of its time."""
    return torch._VF._unpack_dual(tensor, 0)[1]  # type: ignore[attr-defined]


def may_be_dual(tensor: Tensor | None) -> bool:
    """Whether an operator has to pass a tangent on. `is_grads_batched` hides if there is one."""
    if tensor is None or not torch._C._is_fwd_grad_enabled():
        return False
    return is_batched(tensor) or tangent_of(tensor) is not None


def transforms_can_run_fused() -> bool:
    """Whether `Transform` knows each of the active `torch.func` transforms."""
    return all(each.key() != _Kind.Functionalize for each in _functorch.get_interpreter_stack())


# An operator's kernel for this key gets its arguments before any `torch.func` transform does.
BEFORE_TRANSFORMS = "FuncTorchDynamicLayerFrontMode"


class Transform:
    """The innermost active `vmap`, `grad` or `jvp`. Inside `with`, the others go on without it."""

    def __init__(self) -> None:
        self._interpreter: Any = _functorch.peek_interpreter_stack()
        self._level, kind = self._interpreter.level(), self._interpreter.key()
        self.is_vmap, self.is_jvp = kind == _Kind.Vmap, kind == _Kind.Jvp

    def __enter__(self) -> None:
        # A derivative switches its mode on for itself alone.
        self._modes = reverse, forward = torch.is_grad_enabled(), torch._C._is_fwd_grad_enabled()
        if self.is_jvp:
            forward = forward and _functorch.CJvpInterpreterPtr(self._interpreter).prevFwdGradMode()
        elif not self.is_vmap:
            reverse = reverse and _functorch.CGradInterpreterPtr(self._interpreter).prevGradMode()
        self._layer = _functorch.pop_dynamic_layer_stack()
        self._set_modes(reverse, forward)

    def __exit__(self, *_: object) -> None:
        self._set_modes(*self._modes)
        _functorch.push_dynamic_layer_stack(self._layer)

    def _set_modes(self, reverse: bool, forward: bool) -> None:
        if reverse != torch.is_grad_enabled():
            torch._C._set_grad_enabled(reverse)
        torch._C._set_fwd_grad_enabled(forward)

    def batch_size(self) -> int:
        return _functorch.CVmapInterpreterPtr(self._interpreter).batchSize()

    def unbatch(self, tensor: Tensor) -> tuple[Tensor, int | None]:
        """The tensor with `vmap`'s axis, and where that is."""
        return _functorch._unwrap_batched(_functorch.unwrap_if_dead(tensor), self._level)

    def batch(self, tensor: Tensor, axis: int) -> Tensor:
        return _functorch._add_batch_dim(tensor, axis, self._level)

    def lift(self, tensor: Tensor) -> Tensor:
        """For `grad` and `jvp`: makes a tensor from outside the transform a constant within it."""
        kind = _functorch.CJvpInterpreterPtr if self.is_jvp else _functorch.CGradInterpreterPtr
        return kind(self._interpreter).lift(_functorch.unwrap_if_dead(tensor))

    def unwrap(self, tensor: Tensor) -> Tensor:
        return _functorch._unwrap_for_grad(tensor, self._level)

    def wrap(self, tensor: Tensor) -> Tensor:
        return _functorch._wrap_for_grad(tensor, self._level)

    def record(self, apply: Callable[..., Any], *arguments: Any) -> Any:
        """Applies a `SingleLevelFunction` for this `grad`'s graph alone."""
        allowed = _functorch.get_single_level_autograd_function_allowed()
        _functorch.set_single_level_autograd_function_allowed(True)
        try:
            return apply(*arguments)
        finally:
            _functorch.set_single_level_autograd_function_allowed(allowed)


def are_plain(tensors: tuple[Tensor | None, ...]) -> bool:
    """Whether a kernel may use these tensors' memory without PyTorch's dispatcher."""
    for tensor in tensors:
        if tensor is not None and not (
            type(tensor) in PLAIN_TYPES
            and _has_storage(tensor)
            and not tensor.is_neg()
            and not tensor._is_zerotensor()
        ):
            return False
    return not (_dispatch_mode_count() or _is_key_included(_PRE_DISPATCH))


def guard(batch: Tensor, *others: Tensor) -> Callable[..., bool]:
    """A quick test that tensors are like these, in all but their strides and `batch`'s length.

    It compares type, dtype, device, shape, `requires_grad` and the dispatch keys, which take in
    the thread's autocast, `torch.func` and tracing. `is_watched` covers the rest of its state.
    """
    sizes: list[Any] = [[None, *batch.shape[1:]], *(list(each.shape) for each in others)]
    strides = [[None] * len(each) for each in sizes]
    guards = _TensorGuards(batch, *others, dynamic_dims_sizes=sizes, dynamic_dims_strides=strides)
    return guards.check


def is_watched() -> bool:
    """Whether forward-mode AD or a dispatch mode is on."""
    return forward_ad._current_level >= 0 or _dispatch_mode_count() > 0


def eager_apply(function: type[torch.autograd.Function]) -> Callable[..., Any]:
    """`function.apply` for plain tensors, without its Python preamble for `torch.func`."""
    return super(torch.autograd.Function, function).apply  # type: ignore[misc]


def quick_attribute(kind: str, name: str) -> Any:
    """A class attribute that reads one of a module's "parameters", "buffers" or "modules".

    It takes a fraction of `Module.__getattr__`'s time. Plain attributes and parametrizations of
    the same name still come first.
    """
    return _QuickAttribute(f"_{kind}", name)


class _QuickAttribute:
    def __init__(self, store: str, name: str) -> None:
        self.store, self.name = store, name

    def __get__(self, module: torch.nn.Module | None, owner: type | None = None) -> Any:
        if module is None:
            return self
        try:
            return module.__dict__[self.store][self.name]
        except KeyError:
            return module.__getattr__(self.name)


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


def share_call_hooks(old: torch.nn.Module, new: torch.nn.Module) -> None:
    """Gives `new` the forward and backward hooks of `old`, whose handles still remove them."""
    for name, value in vars(old).items():
        if name.startswith(("_forward_", "_backward_", "_is_full_backward_hook")):
            setattr(new, name, value)


def current_stream_handle(device: int) -> int:
    """`torch.cuda.current_stream(device).cuda_stream`, without building a Stream object."""
    return torch._C._cuda_getCurrentRawStream(device)
