"""Checks on the data that users give to continual learning, which may be of any dtype."""

from torch import Tensor


def require_tensor(name: str, value: object) -> Tensor:
    if not isinstance(value, Tensor):
        raise TypeError(f"{name} must be a tensor, got {type(value).__name__}")
    return value


def check_rows(x: Tensor) -> None:
    """Refuses new inputs that have no bounding box."""
    if require_tensor("x", x).dim() < 2 or x.numel() == 0:
        raise ValueError(f"x must hold rows of features, got shape {tuple(x.shape)}")
    if not x.isfinite().all():
        raise ValueError("x must be finite, but it holds NaN or infinity")
