"""Frozen values and protocols that every layer shares. Nothing here touches a device or imports Triton."""
