"""Plumbing that knows nothing of the framework: files, settings, arrays and containers."""
