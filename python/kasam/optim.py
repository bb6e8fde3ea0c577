"""An optimiser for models that mix sparse and dense gradients."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.optim.adam import adam
from torch.optim.optimizer import ParamsT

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

    def _step_group(self, group: dict[str, Any]) -> None:
        moments = ["exp_avg", "exp_avg_sq"] + ["max_exp_avg_sq"] * group["amsgrad"]
        updated, gradients, steps, sparse = [], [], [], []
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
            if gradient.is_sparse:
                gradient = gradient.coalesce()
                rows = _Rows(gradient, tensors)
                gradient, tensors = gradient.values().contiguous(), rows.copies
                sparse.append(rows)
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
        for rows in sparse:
            rows.write_back()


class _Rows:
    """Copies of those rows of some tensors that a coalesced gradient holds."""

    def __init__(self, gradient: Tensor, tensors: list[Tensor]) -> None:
        indices, axes = gradient.indices(), gradient.sparse_dim()
        self.tensors, self.index = tensors, indices.unbind()
        if axes and all(each.is_contiguous() for each in tensors):
            # One index is several times quicker than one for each axis.
            flat = self.index[0]
            for index, size in zip(self.index[1:], gradient.shape[1:axes], strict=True):
                flat = index.add(flat, alpha=size)
            self.tensors, self.index = [each.flatten(0, axes - 1) for each in tensors], (flat,)
            self.copies = [each.index_select(0, flat) for each in self.tensors]
        else:
            self.copies = [each[self.index].contiguous() for each in tensors]

    def write_back(self) -> None:
        for destination, source in zip(self.tensors, self.copies, strict=True):
            destination.index_put_(self.index, source)
