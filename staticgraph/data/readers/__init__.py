"""Datasets that read the user's files."""
