"""Causal attention over a packed row, in which each token sees only its own example."""
