"""The fusion rules, which `Graph`, `convert` and the Inductor pass share, and the folding of a batch norm."""
