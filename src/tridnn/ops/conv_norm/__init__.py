"""A convolution and the normalisation beside it as one problem, which saves passes over the image between them."""
