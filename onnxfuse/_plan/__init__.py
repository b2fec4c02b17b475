"""From a partition's nodes to its execution plan. It touches no device."""
