"""Samples images and volumes at the points of a grid."""
