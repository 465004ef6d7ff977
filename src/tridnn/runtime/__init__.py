"""Turns a Schedule into work on a device: targets, launch limits, compilation and launching."""
