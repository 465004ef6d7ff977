"""The negative log-likelihood loss, over rows, images and volumes."""
