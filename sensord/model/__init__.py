"""The model file format, and inference with ONNX Runtime."""
