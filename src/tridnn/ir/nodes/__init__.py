"""A graph's nodes. Each reads and writes tensors by uid, under hipDNN's names for them, and poses one problem."""
