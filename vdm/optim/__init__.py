"""Optimisers, gradient clipping, loss scaling and moving averages, on trees of arrays."""
