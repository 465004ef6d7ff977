"""Resizes images: nearest, linear and cubic interpolation, with or without antialiasing."""
