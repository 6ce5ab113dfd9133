"""ONNX export, quantization and writing the model file."""
