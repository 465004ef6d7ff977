"""Graphs of hipDNN's nodes, fused and run as a sequence of plans."""

from tridnn.graph.graph import Graph

__all__ = ["Graph"]
