"""Runs the user's Python on tracers, and records what it computes."""
