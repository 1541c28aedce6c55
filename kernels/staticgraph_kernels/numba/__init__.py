"""Kernels that numba compiles. It is imported only for code that is not in the cache."""
