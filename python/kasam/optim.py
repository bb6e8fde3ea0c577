"""An optimiser for models that mix sparse and dense gradients."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.optim.adam import adam
from torch.optim.optimizer import ParamsT

from kasam_ops.backends import cpu
from kasam_ops.checks import DTYPES
from kasam_ops.torch_internals import is_readable, never_compiled

_ADAM_OPTIONS = ("lr", "eps", "weight_decay", "decoupled_weight_decay", "amsgrad", "maximize")


class LazyAdam(torch.optim.Optimizer):
    """Adam, or AdamW with `decoupled_weight_decay`, that also takes sparse gradients.

    A dense gradient gets `torch.optim.Adam`'s update. A sparse one gets the same update on the
    rows that it holds: the other rows and their moments stay bit-identical, with no weight decay
    either. As in `torch.optim.SparseAdam`, bias correction counts the steps of the whole tensor.

    The state is `torch.optim.Adam`'s, and so are the arguments, without `capturable` and
    `differentiable`. A CUDA graph can capture a step on dense gradients with `fused=True`.
    """

    def __init__(
        self,
        params: ParamsT,
        lr: float | Tensor = 1e-3,
        betas: tuple[float, float] = (0.9, 0.999),
        eps: float = 1e-8,
        weight_decay: float = 0.0,
        amsgrad: bool = False,
        *,
        decoupled_weight_decay: bool = False,
        maximize: bool = False,
        foreach: bool | None = None,
        fused: bool | None = None,
    ) -> None:
        for name, value in (("lr", lr), ("eps", eps), ("weight_decay", weight_decay)):
            if not value >= 0:
                raise ValueError(f"{name} must be at least 0, got {value}")
        if len(betas) != 2 or not all(0 <= beta < 1 for beta in betas):
            raise ValueError(f"betas must be two numbers in [0, 1), got {betas}")
        options = (lr, eps, weight_decay, decoupled_weight_decay, amsgrad, maximize)
        defaults = dict(zip(_ADAM_OPTIONS, options, strict=True))
        super().__init__(params, defaults | {"betas": betas, "foreach": foreach, "fused": fused})

    @torch.no_grad()
    def step(self, closure: Callable[[], Any] | None = None) -> Any:
        """Updates the parameters once, and returns the loss of `closure` if there is one."""
        with torch.enable_grad():
            loss = None if closure is None else closure()
        for group in self.param_groups:
            self._check_group(group)
        for group in self.param_groups:
            if _has_sparse_gradient(group):
                self._step_group_eagerly(group)
            else:
                self._step_group(group)
        return loss

    def _check_group(self, group: dict[str, Any]) -> None:
        """Refuses what would otherwise give a wrong update without an error."""
        capturing = torch.cuda.is_initialized() and torch.cuda.is_current_stream_capturing()
        if capturing and not group["fused"]:
            raise RuntimeError(
                "a CUDA graph would replay LazyAdam with a fixed step count: pass fused=True"
            )
        for parameter in group["params"]:
            mean = self.state.get(parameter, {}).get("exp_avg")
            if parameter.grad is not None and mean is not None and mean.shape != parameter.shape:
                raise ValueError(
                    f"the optimiser's state has shape {tuple(mean.shape)}, but its parameter has "
                    f"shape {tuple(parameter.shape)}: it belongs to another model or grid"
                )

    @never_compiled
    def _step_group_eagerly(self, group: dict[str, Any]) -> None:
        """The compiler fails on a sparse tensor's values."""
        self._step_group(group)

    def _step_group(self, group: dict[str, Any]) -> None:
        moments = ["exp_avg", "exp_avg_sq"] + ["max_exp_avg_sq"] * group["amsgrad"]
        updated, gradients, steps, copies = [], [], [], []
        for parameter in group["params"]:
            gradient = parameter.grad
            if gradient is None:
                continue
            state = self.state[parameter]
            if not state:
                device = parameter.device if group["fused"] else "cpu"
                state["step"] = torch.zeros((), dtype=torch.float32, device=device)
                state.update({name: torch.zeros_like(parameter) for name in moments})
            tensors = [parameter, *(state[name] for name in moments)]
            if gradient.is_sparse and not gradient.sparse_dim():  # its one row is the whole tensor
                gradient = torch.empty_like(parameter).copy_(gradient.to_dense())
            if gradient.is_sparse:
                gradient = gradient.coalesce()
                if _fits_the_kernel(gradient, tensors):
                    _update_in_place(gradient, tensors, state["step"], group)
                    continue
                index, whole = gradient.indices().unbind(), tensors
                gradient = gradient.values().contiguous()
                tensors = [each[index].contiguous() for each in whole]
                copies += [(each, index, rows) for each, rows in zip(whole, tensors, strict=True)]
            updated.append(tensors)
            gradients.append(gradient)
            steps.append(state["step"])
        if not updated:
            return

        parameters, means, squares, *peaks = map(list, zip(*updated, strict=True))
        adam(
            parameters,
            gradients,
            means,
            squares,
            peaks[0] if peaks else [],
            steps,
            foreach=group["foreach"],
            fused=group["fused"],
            has_complex=any(parameter.is_complex() for parameter in parameters),
            beta1=group["betas"][0],
            beta2=group["betas"][1],
            **{name: group[name] for name in _ADAM_OPTIONS},
        )
        for destination, index, rows in copies:
            destination.index_put_(index, rows)


def _has_sparse_gradient(group: dict[str, Any]) -> bool:
    return any(each.grad is not None and each.grad.is_sparse for each in group["params"])


def _fits_the_kernel(gradient: Tensor, tensors: list[Tensor]) -> bool:
    shape, dtype = gradient.shape, gradient.dtype
    return (
        dtype in DTYPES
        and cpu.unavailable(gradient.device) is None
        and gradient.values().numel() > 0
        and all(
            is_readable(each)
            and each.is_contiguous()
            and (each.shape, each.dtype) == (shape, dtype)
            for each in tensors
        )
    )


def _update_in_place(
    gradient: Tensor, tensors: list[Tensor], step: Tensor, group: dict[str, Any]
) -> None:
    """Copying the rows out and back would cost twice what Adam itself does."""
    values, peak = gradient.values().contiguous(), tensors[3] if group["amsgrad"] else None
    width, count = values.numel() // values.shape[0], float(step) + 1
    rates = (group["lr"], *group["betas"], group["eps"], group["weight_decay"])
    flags = (group["decoupled_weight_decay"], group["maximize"])
    cpu.lazy_adam(gradient.indices(), values, *tensors[:3], peak, width, count, *rates, *flags)
    step.fill_(count)
    torch.autograd.graph.increment_version(tensors)
