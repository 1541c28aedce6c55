"""Iterators over batches."""
