"""Sums, products, extremes and norms over any axes of a tensor."""
