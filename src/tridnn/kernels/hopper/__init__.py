"""A persistent, warp-specialised GEMM for Hopper, in Gluon. Start at gemm.py."""
