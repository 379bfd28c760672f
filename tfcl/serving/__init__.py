"""Exports for TensorFlow, LiteRT and ONNX Runtime."""
