"""Thirteen workloads that the compiler was not tuned on."""
