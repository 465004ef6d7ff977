"""Reflection and replication padding."""
