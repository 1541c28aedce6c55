"""Seven workloads that the compiler was tuned on."""
