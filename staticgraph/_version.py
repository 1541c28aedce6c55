"""The release, which the package and its build both read."""

__version__ = "0.1.0"
