"""The timing behind `onnxfuse bench`."""
