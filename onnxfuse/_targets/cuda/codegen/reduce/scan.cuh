// One step of an inclusive scan along a row, by a group of one thread, one warp or the whole block.
//
// Each thread holds WIDTH adjacent values, and `carry` is the total of all earlier steps. Afterwards each
// value is its inclusive prefix, and `carry` includes this step. The order is fixed.
template <int GROUP_THREADS, class T, int WIDTH, class Combine>
DEVICE void scan_step(T (&values)[WIDTH], T& carry, T identity, Combine combine_op) {
#pragma unroll
  for (int i = 1; i < WIDTH; ++i) values[i] = combine_op(values[i - 1], values[i]);
  T prefix = identity, total = values[WIDTH - 1];
#pragma unroll
  for (int mask = 1; mask < (GROUP_THREADS < 32 ? GROUP_THREADS : 32); mask *= 2) {
    const T other = shuffle_xor(total, mask);
    if (threadIdx.x & mask) prefix = combine_op(other, prefix);
    total = combine_op(total, other);
  }
  if constexpr (GROUP_THREADS > 32) {
    __shared__ T totals[GROUP_THREADS / 32];
    __syncthreads();  // the last step's readers are done
    if (threadIdx.x % 32 == 0) totals[threadIdx.x / 32] = total;
    __syncthreads();
    total = identity;
#pragma unroll
    for (int warp = 0; warp < GROUP_THREADS / 32; ++warp) {
      if (warp == threadIdx.x / 32) prefix = combine_op(total, prefix);
      total = combine_op(total, totals[warp]);
    }
  }
  prefix = combine_op(carry, prefix);
  carry = combine_op(carry, total);
#pragma unroll
  for (int i = 0; i < WIDTH; ++i) values[i] = combine_op(prefix, values[i]);
}
