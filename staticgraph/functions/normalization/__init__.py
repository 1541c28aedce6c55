"""Functions that rescale activations by their own statistics."""
