"""Compiles for the host's processor."""
