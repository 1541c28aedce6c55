"""Caffe's files: one schema, a reader and a writer."""
