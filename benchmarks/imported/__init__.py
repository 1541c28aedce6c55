"""Imported models, beside ONNX Runtime on the same file and beside PyTorch."""
