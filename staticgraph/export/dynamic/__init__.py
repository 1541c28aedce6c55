"""Dynamic axes: one symbolic graph for a model, and the sizes for which it was verified."""
