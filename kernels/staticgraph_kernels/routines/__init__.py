"""Irregular primitives, as plain Python for numba to compile.

Each takes its inputs and then its results, which start as zeros. None allocates, so that its code
loads without numba: what it needs to work in is among its results.
"""
