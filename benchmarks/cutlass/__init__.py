"""Our Hopper main loops beside CUTLASS's, by their SASS."""
