"""The tensor IR: scalar expressions and the primitive tensors built from them."""
