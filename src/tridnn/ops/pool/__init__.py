"""Max and average pooling, plain or adaptive."""
