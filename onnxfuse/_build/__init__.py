"""`onnxfuse build`: a model's plans, compiled into a library that stock ONNX Runtime loads."""
