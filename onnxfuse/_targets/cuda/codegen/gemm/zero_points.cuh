// Turns a warp's sums of a * b into sums of (a - za) * (b - zb).
//
// That takes the sum of each row of a and of each column of b. Tensor cores find those that were not worked
// out on load, as products with ones. All of it is linear, so each split of the depth corrects its own part.
//
//   left_zero(batch, row) and right_zero(batch, column) give the zero points.
//   column_sum(batch, column) gives a constant operand's sum over the whole depth.

template <class Warp, bool ROW_SUMS, bool COLUMN_SUMS, class LeftZero, class RightZero, class ColumnSum>
struct ZeroPoints {
  Index depth;
  LeftZero left_zero;
  RightZero right_zero;
  ColumnSum column_sum;
  Pack<i32, 4> row_sums[Warp::DOWN], column_sums[Warp::ACROSS];

  DEVICE void include(const typename Warp::Fragments& fragments) {
    constexpr u32 ONES = 0x01010101;
    if constexpr (ROW_SUMS)
#pragma unroll
      for (int i = 0; i < Warp::DOWN; ++i) mma<typename Warp::T, i8>(row_sums[i], fragments.left[i].words, ONES, ONES);
    if constexpr (COLUMN_SUMS)
#pragma unroll
      for (int j = 0; j < Warp::ACROSS; ++j) {
        const u32 ones[4] = {ONES, ONES, ONES, ONES}, *right = fragments.right[j / 2].words + j % 2 * 2;
        mma<i8, typename Warp::RightT>(column_sums[j], ones, right[0], right[1]);
      }
  }

  DEVICE void correct(typename Warp::Sums& sums, Index batch, Index row, Index column, Index rows, Index columns) const {
    const bool is_first_split = blockIdx.y == 0;
    u32 zeros[Warp::DOWN * 2], centered[Warp::DOWN * 2];
#pragma unroll
    for (int i = 0; i < Warp::DOWN * 2; ++i) {
      zeros[i] = left_zero(batch, at_most(row + i * 8 + lane_id() / 4, rows - 1));
      centered[i] = row_sums[i / 2][i % 2 * 2] - (is_first_split ? u32(depth) * zeros[i] : 0);
    }
#pragma unroll
    for (int j = 0; j < Warp::ACROSS * 2; ++j) {
      const Index own = at_most(column + j / 2 * 8 + lane_id() % 4 * 2 + j % 2, columns - 1);
      const u32 zero = right_zero(batch, own);
      const u32 total = COLUMN_SUMS ? column_sums[j / 2][j % 2] : is_first_split ? column_sum(batch, own) : 0;
#pragma unroll
      for (int i = 0; i < Warp::DOWN * 2; ++i) {
        i32& sum = sums[i / 2][j / 2][i % 2 * 2 + j % 2];
        sum = u32(sum) - zeros[i] * total - zero * centered[i];
      }
    }
  }
};

template <class Warp, bool ROW_SUMS, bool COLUMN_SUMS, class LeftZero, class RightZero, class ColumnSum>
DEVICE auto zero_points(Index depth, LeftZero left_zero, RightZero right_zero, ColumnSum column_sum) {
  return ZeroPoints<Warp, ROW_SUMS, COLUMN_SUMS, LeftZero, RightZero, ColumnSum>{depth, left_zero, right_zero, column_sum};
}
