"""Measures of how good predictions are. They have no gradient."""
