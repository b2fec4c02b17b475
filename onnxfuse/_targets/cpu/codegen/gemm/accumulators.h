// What all microkernels share.

#define VECTORS (NR / LANES)
#define SMALL_M 3  // up to which the loop is memory-bound
#define EACH_ACCUMULATOR UNROLLED for (int row = 0; row < m; ++row) UNROLLED for (int vector = 0; vector < VECTORS; ++vector)

// Left to itself, Clang loads all of a step's operands first, and then spills accumulators.
#ifdef __clang__
#define IN_ORDER volatile
#else
#define IN_ORDER
#endif
