"""Kernel descriptions in, machine code out."""
