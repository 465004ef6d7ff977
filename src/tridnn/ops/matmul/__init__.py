"""Products of matrices, in batches and with an epilogue."""
