"""Conditions on shapes and dtypes, for `check_type_forward`."""

from staticgraph.core.type_check import *
from staticgraph.core.type_check import __all__
