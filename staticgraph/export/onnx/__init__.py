"""Translation of a frozen model to ONNX."""
