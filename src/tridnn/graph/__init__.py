"""Graphs of convolutions and pointwise operations, fused and run as a sequence of plans."""

from tridnn.graph.graph import Graph

__all__ = ["Graph"]
