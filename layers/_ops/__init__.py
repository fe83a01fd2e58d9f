"""Differentiable operations and the collectives inside them."""
