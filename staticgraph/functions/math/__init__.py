"""Arithmetic, reductions, products and special functions."""
