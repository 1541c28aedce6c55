"""Datasets, the iterators that cut them into batches, and the converters that stack those."""
