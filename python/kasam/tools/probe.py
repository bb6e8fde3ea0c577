"""Runs a module to see what reaches its spline layers, and leaves no trace of the run."""

import contextlib
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import Tensor, nn

from kasam.layers.base import SplineLayer
from kasam.tools.layers import input_rows, label, spline_layers
from kasam.tools.ranks import unwrapped

Watcher = Callable[[SplineLayer, Tensor], None]


class Probe:
    """A call of a module, which can be repeated with the same random numbers."""

    def __init__(self, module: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        self.names = {layer: name for name, layer in spline_layers(module).items()}
        self.module, self.args, self.kwargs = unwrapped(module)[0], args, kwargs

    def run(self, watcher: Watcher) -> None:
        """Shows `watcher` each call's input as [N, features], just before the layer runs."""

        def hook(layer: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
            rows = input_rows(layer, args[0] if args else kwargs.get("x"))
            if rows is not None:
                watcher(layer, rows)

        with contextlib.ExitStack() as stack:
            for layer in self.names:
                stack.enter_context(layer.register_forward_pre_hook(hook, with_kwargs=True))
            stack.enter_context(_state_restored(self.module))
            # Compiled code would not see hooks that came after it.
            stack.enter_context(torch.compiler.set_stance("force_eager"))
            stack.enter_context(torch.no_grad())
            # Autocast would go on using this run's copies of the weights.
            stack.callback(torch.clear_autocast_cache)
            # The module may work in place on its arguments.
            args = [each.clone() if isinstance(each, Tensor) else each for each in self.args]
            self.module(*args, **self.kwargs)

    def check_finite(self, layer: SplineLayer, rows: Tensor) -> None:
        """Refuses an input with NaN or an infinity in it."""
        bad = rows.isfinite().all(0).logical_not().nonzero()
        if len(bad):
            feature = int(bad[0])
            kind = "NaN" if rows[:, feature].isnan().any() else "an infinity"
            raise ValueError(
                f"the data that reaches {label(self.names[layer])} has {kind} in feature {feature}"
            )

    def inputs(self) -> dict[SplineLayer, Tensor]:
        """All the input, checked to be finite, of each layer that gets any."""
        seen: dict[SplineLayer, list[Tensor]] = {}

        def keep(layer: SplineLayer, rows: Tensor) -> None:
            self.check_finite(layer, rows)
            if len(rows):
                seen.setdefault(layer, []).append(rows.clone())

        self.run(keep)
        return {layer: torch.cat(calls) for layer, calls in seen.items()}


@contextlib.contextmanager
def _state_restored(module: nn.Module) -> Iterator[None]:
    """Restores the random generators, and buffers such as batch norm's running statistics."""
    saved = [
        (owner, name, buffer, buffer.clone())
        for owner in module.modules()
        if not isinstance(owner, SplineLayer)
        for name, buffer in owner.named_buffers(recurse=False)
        if not nn.parameter.is_lazy(buffer)
    ]
    devices = {each.device for each in module.parameters() if not each.is_cpu}
    kind = next(iter(devices)).type if devices else "cpu"
    try:
        with torch.random.fork_rng([each.index for each in devices], device_type=kind):
            yield
    finally:
        with torch.no_grad():
            for owner, name, buffer, values in saved:
                setattr(owner, name, buffer)
                if not torch.equal(buffer, values):
                    buffer.copy_(values)
