"""Aids to checking, drawing and timing a model. Training needs none of them."""
