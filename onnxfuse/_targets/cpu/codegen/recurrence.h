// A recurrence's product of a few rows of state with panels of weights. Each sum runs over k in order, so a
// result does not depend on how the rows are grouped.

#define PANEL_VECTORS (PANEL_WIDTH / LANES)
// Several rows share each load of a strip of a panel. A lone row takes a wider one, to have enough sums in flight.
#define STRIP_VECTORS (LANES == 16 ? 4 : 2)
#define LONE_STRIP_VECTORS (PANEL_VECTORS < 8 ? PANEL_VECTORS : 8)
#define STRIP_ROWS (LANES == 4 ? 4 : 6)

INLINE void multiply_strips(const Real* states, const Real* panel, Real* products, int rows, int vectors) {
  for (int column = 0; column < PANEL_WIDTH; column += vectors * LANES) {
    Reals sums[STRIP_ROWS][8];
    UNROLLED for (int row = 0; row < rows; ++row) UNROLLED for (int i = 0; i < vectors; ++i) sums[row][i] = (Reals){0};
    for (Index k = 0; k < UNITS; ++k) {
      Reals weights[8];
      UNROLLED for (int i = 0; i < vectors; ++i) weights[i] = load_reals(panel + k * PANEL_WIDTH + column + i * LANES, LANES);
      UNROLLED for (int row = 0; row < rows; ++row) {
        const Reals state = splat_reals(states[row * STATE_LD + k]);
        UNROLLED for (int i = 0; i < vectors; ++i) sums[row][i] = multiply_add_reals(state, weights[i], sums[row][i]);
      }
    }
    UNROLLED for (int row = 0; row < rows; ++row) UNROLLED for (int i = 0; i < vectors; ++i)
      store_reals(products + row * PRODUCT_LD + column + i * LANES, sums[row][i], LANES);
  }
}

// Steps take the panels forward and backward in turn, so that each starts with those that are still in the cache.
static __attribute__((noinline)) void multiply_states(const Real* states, Index rows, const Real* panels, Index count,
                                                      int is_backward, Real* products) {
  for (Index i = 0; i < count; ++i) {
    const Index column = (is_backward ? count - 1 - i : i) * PANEL_WIDTH;
    Index row = 0;
#define MULTIPLY(height, vectors) \
  multiply_strips(states + row * STATE_LD, panels + column * UNITS, products + row * PRODUCT_LD + column, height, vectors)
    for (; HAS_ROWS && row + STRIP_ROWS <= rows; row += STRIP_ROWS) MULTIPLY(STRIP_ROWS, STRIP_VECTORS);
    for (; HAS_ROWS && row + 2 <= rows; row += 2) MULTIPLY(2, 4);
    if (row < rows) MULTIPLY(1, LONE_STRIP_VECTORS);
  }
}
