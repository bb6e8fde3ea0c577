"""Pictures of learned splines. Drawing needs matplotlib: `pip install matplotlib`."""

from kasam.plot.diagram import network
from kasam.plot.functions import bases, edges, shape_functions

__all__ = ["bases", "edges", "network", "shape_functions"]
