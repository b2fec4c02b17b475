"""From ONNX nodes to the tensor IR, with symbolic shapes."""
