"""Autodiff through a decorated call, whose whole tape is one step of the caller's."""
