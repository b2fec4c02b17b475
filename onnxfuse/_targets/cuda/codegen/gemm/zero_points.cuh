// Corrects a warp's accumulators from the sum of a * b to the sum of (a - za) * (b - zb).
//
// That needs the row sums of A and the column sums of B. Those not precomputed at load time are MMAs with
// ones. The correction is linear, so each split-K slice corrects its own part.
//
//   a_zero(batch, row) and b_zero(batch, column) give the zero points.
//   column_sum(batch, column) gives a constant B's sum over all of K.

template <class Warp, bool ROW_SUMS, bool COLUMN_SUMS, class ZeroA, class ZeroB, class ColumnSum>
struct ZeroPoints {
  Index K;
  ZeroA a_zero;
  ZeroB b_zero;
  ColumnSum column_sum;
  Pack<i32, 4> row_sums[Warp::MMAS_M], column_sums[Warp::MMAS_N];

  DEVICE void accumulate(const typename Warp::Fragments& fragments) {
    constexpr u32 ONES = 0x01010101;
    if constexpr (ROW_SUMS)
#pragma unroll
      for (int i = 0; i < Warp::MMAS_M; ++i) mma<typename Warp::T, i8>(row_sums[i], fragments.a[i].words, ONES, ONES);
    if constexpr (COLUMN_SUMS)
#pragma unroll
      for (int j = 0; j < Warp::MMAS_N; ++j) {
        const u32 ones[4] = {ONES, ONES, ONES, ONES}, *b = fragments.b[j / 2].words + j % 2 * 2;
        mma<i8, typename Warp::ElementB>(column_sums[j], ones, b[0], b[1]);
      }
  }

  DEVICE void correct(typename Warp::Accumulators& acc, Index batch, Index row, Index column, Index M, Index N) const {
    const bool is_first_split = blockIdx.y == 0;
    u32 zeros[Warp::MMAS_M * 2], centered[Warp::MMAS_M * 2];
#pragma unroll
    for (int i = 0; i < Warp::MMAS_M * 2; ++i) {
      zeros[i] = a_zero(batch, at_most(row + i * 8 + lane_id() / 4, M - 1));
      centered[i] = row_sums[i / 2][i % 2 * 2] - (is_first_split ? u32(K) * zeros[i] : 0);
    }
#pragma unroll
    for (int j = 0; j < Warp::MMAS_N * 2; ++j) {
      const Index clamped_column = at_most(column + j / 2 * 8 + lane_id() % 4 * 2 + j % 2, N - 1);
      const u32 zero = b_zero(batch, clamped_column);
      const u32 total =
          COLUMN_SUMS ? column_sums[j / 2][j % 2] : is_first_split ? column_sum(batch, clamped_column) : 0;
#pragma unroll
      for (int i = 0; i < Warp::MMAS_M * 2; ++i) {
        i32& sum = acc[i / 2][j / 2][i % 2 * 2 + j % 2];
        sum = u32(sum) - zeros[i] * total - zero * centered[i];
      }
    }
  }
};

template <class Warp, bool ROW_SUMS, bool COLUMN_SUMS, class ZeroA, class ZeroB, class ColumnSum>
DEVICE auto zero_points(Index K, ZeroA a_zero, ZeroB b_zero, ColumnSum column_sum) {
  return ZeroPoints<Warp, ROW_SUMS, COLUMN_SUMS, ZeroA, ZeroB, ColumnSum>{K, a_zero, b_zero, column_sum};
}
