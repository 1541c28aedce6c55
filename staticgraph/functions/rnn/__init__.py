"""Recurrent cells, and networks of them."""
