"""The fusion rules, shared by `Graph`, `convert` and the Inductor pass."""
