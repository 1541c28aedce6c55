"""Decides whether a call may skip its Python, and generates the guards that check it."""
