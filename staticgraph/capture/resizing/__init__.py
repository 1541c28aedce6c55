"""Replays for sizes that have never been seen, so that Python need not run for each new shape."""
