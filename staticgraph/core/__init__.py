"""Define-by-run: Variables, the tape, links, optimizers' base classes, config and reports."""
