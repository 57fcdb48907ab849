"""Mixtures of experts: their stacked weights, the router, and the operator that runs routed tokens."""
