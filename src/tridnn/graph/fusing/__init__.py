"""Decides which of a graph's nodes run as one step."""
