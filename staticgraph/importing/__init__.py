"""Turns ONNX files, and PyTorch modules by way of ONNX, into chains."""
