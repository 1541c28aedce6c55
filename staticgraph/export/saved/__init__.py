"""Saved schedules, staticgraph's own format for a graph with its weights."""
