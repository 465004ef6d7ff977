"""Layer norm and RMS norm, over the last dimensions."""
