"""The entries of the com.microsoft domain."""
