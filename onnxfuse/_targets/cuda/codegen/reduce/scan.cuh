// One step of a running sum or product along a row, by a team of one thread, one warp or the whole block.
//
// Each member holds WIDTH neighbouring terms, and `carry` is the result of all that came before the team's.
// Afterwards each term is its own running result, and `carry` includes the step. The order is fixed.
template <int TEAM, class T, int WIDTH, class Combine>
DEVICE void scan_step(T (&terms)[WIDTH], T& carry, T identity, Combine combined) {
#pragma unroll
  for (int i = 1; i < WIDTH; ++i) terms[i] = combined(terms[i - 1], terms[i]);
  T before = identity, total = terms[WIDTH - 1];
#pragma unroll
  for (int mask = 1; mask < (TEAM < 32 ? TEAM : 32); mask *= 2) {
    const T other = from_lane_xor(total, mask);
    if (threadIdx.x & mask) before = combined(other, before);
    total = combined(total, other);
  }
  if constexpr (TEAM > 32) {
    __shared__ T totals[TEAM / 32];
    __syncthreads();  // the last step's readers are done
    if (threadIdx.x % 32 == 0) totals[threadIdx.x / 32] = total;
    __syncthreads();
    total = identity;
#pragma unroll
    for (int warp = 0; warp < TEAM / 32; ++warp) {
      if (warp == threadIdx.x / 32) before = combined(total, before);
      total = combined(total, totals[warp]);
    }
  }
  before = combined(carry, before);
  carry = combined(carry, total);
#pragma unroll
  for (int i = 0; i < WIDTH; ++i) terms[i] = combined(before, terms[i]);
}
