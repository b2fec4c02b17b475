"""The first-use check: a kernel family that no GPU had run at release is compared with the proven kernels."""
