"""Rounds a tensor to 8 bits, for the first of a run of scaled convolutions."""
