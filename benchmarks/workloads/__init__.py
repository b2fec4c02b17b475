"""Builds seeded ONNX models with nothing but onnx and NumPy."""
