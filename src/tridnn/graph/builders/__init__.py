"""The calls that build a graph."""
