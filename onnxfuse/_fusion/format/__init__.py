"""The fused file: writing its functions and reading them back."""
