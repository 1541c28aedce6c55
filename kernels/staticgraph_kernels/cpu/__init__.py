"""Kernels as explicit vector code for the host, and the team of threads that runs them."""
