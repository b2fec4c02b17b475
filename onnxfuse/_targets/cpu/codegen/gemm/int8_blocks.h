// Rounds a row of A to int8 in place, with the scale max|x| / 127 for each block, as ONNX Runtime does on x86.

INLINE vf32 larger_bits(vf32 a, vf32 b) { return select_f32((vi32)a > (vi32)b, a, b); }  // NaN is the largest
INLINE vf32 sum_of(vf32 a, vf32 b) { return a + b; }

static void quantize_row(f32* row, Index length) {
  typedef i8 Codes __attribute__((vector_size(16)));
  f32* to = row;
  for (const f32* block = row; block < row + length; block += BLOCK_LENGTH) {
    vf32 largest = {0}, sum = {0};
    for (int k = 0; k < BLOCK_LENGTH; k += LANES) largest = larger_bits(abs_f32(load_f32(block + k, LANES)), largest);
    ALL_REDUCE_LANES(largest, larger_bits);
    const vf32 inverse = min_f32(127 / largest, splat_f32(__FLT_MAX__));
    Codes codes[BLOCK_LENGTH / 16];
    for (int k = 0; k < BLOCK_LENGTH; k += LANES) {
      // A NaN becomes a number, and its block's scale carries it.
      const vf32 rounded = rint_f32(max_f32(load_f32(block + k, LANES) * inverse, splat_f32(-127)));
      sum += rounded;
      store_i8((i8*)codes + k, CONVERT(i32, rounded), LANES);
    }
    // A word of 4-bit codes gives its even k first, and then its odd ones.
    for (int i = 0; i < BLOCK_LENGTH / 16 && GEMM_TYPE == GEMM_BLOCKS4; ++i)
      codes[i] = SHUFFLE(codes[i], codes[i], 0, 2, 4, 6, 1, 3, 5, 7, 8, 10, 12, 14, 9, 11, 13, 15);
    __builtin_memcpy(to, codes, BLOCK_LENGTH);
    to += BLOCK_LENGTH / 4;
    ALL_REDUCE_LANES(sum, sum_of);
    *to++ = largest[0] / 127;
    *to++ = sum[0];
  }
}
