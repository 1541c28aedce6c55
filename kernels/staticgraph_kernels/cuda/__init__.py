"""The CUDA backend: the same descriptions as PTX, or compiled for the host to be tested."""
