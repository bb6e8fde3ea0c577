"""Builds kasam modules from other libraries' state dicts, without those libraries."""

from kasam.convert.efficient_kan import from_efficient_kan
from kasam.convert.pykan import from_pykan
from kasam.convert.torch_conv_kan import from_torch_conv_kan

__all__ = ["from_efficient_kan", "from_pykan", "from_torch_conv_kan"]
