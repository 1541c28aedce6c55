"""Compiles for NVIDIA GPUs."""
