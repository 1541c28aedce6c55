"""What the runner knows of a workload."""

import json
import os
from pathlib import Path

# A JSON file of more sizes, as {"size": {"workload": {"setting": value}}}.
_PATH = os.environ.get("RACE_SIZES")
OWN_SIZES = json.loads(Path(_PATH).read_text()) if _PATH else {}
SIZES = tuple({"public": {}, "odd": {}} | OWN_SIZES)


class Workload:
    """A model at one size, with its settings as attributes. Each suite has a subclass."""

    suite: str  # The package that writes it for each engine.
    PUBLIC: dict  # Each workload's settings.
    ODD: dict  # Those that differ at the odd size.
    checked: tuple  # The batches of the first steps, whose results are compared.
    tolerance: float
    is_stream = False  # Timed once through all its batches, compiles included.

    def __init__(self, name, size):
        changes = ({"public": {}, "odd": self.ODD} | OWN_SIZES)[size].get(name, {})
        if unknown := changes.keys() - self.PUBLIC[name].keys():
            raise ValueError(f"{name} has no setting {min(unknown)!r}; correct RACE_SIZES")
        vars(self).update(self.PUBLIC[name] | changes, name=name, size=size)

    def batches(self):
        """Return the arguments of each step, as NumPy arrays."""
        raise NotImplementedError

    def variants(self, engine):
        """Return the forms worth trying, which its `in_*.py` explains; none if it cannot run."""
        raise NotImplementedError

    def thread_counts(self):
        """Return the counts worth trying, the likeliest first."""
        raise NotImplementedError

    def flops(self):
        """Return the FLOPs of a step's matmuls and direct convolutions, if they are known."""
        return None
