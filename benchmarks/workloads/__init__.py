"""Every model that is benchmarked, built from seeded weights with onnx and NumPy alone."""
