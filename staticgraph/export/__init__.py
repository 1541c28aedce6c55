"""Models written in, and read from, other formats: ONNX, Caffe and saved schedules."""
