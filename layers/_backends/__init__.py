"""Stateless kernels. The only place that imports a vendor's package."""
