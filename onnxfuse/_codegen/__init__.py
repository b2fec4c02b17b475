"""The parts of code generation that the C and CUDA targets share."""
