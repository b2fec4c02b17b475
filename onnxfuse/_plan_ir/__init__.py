"""The execution plan: plain data that says what to launch, symbolic in the input sizes."""
