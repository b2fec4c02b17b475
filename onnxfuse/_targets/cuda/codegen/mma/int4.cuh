// (code - zero) * scale for 4-bit codes, two to a byte, without the slow conversion from integers.
//
// A code set into the fraction of a power of two makes that number plus the code. FLIP turns signed codes into
// unsigned ones. The results are those of the plain arithmetic, bit for bit.

DEVICE u32 masked_into(u32 bits, u32 mask, u32 background) {
  asm("lop3.b32 %0, %0, %1, %2, 0xea;" : "+r"(bits) : "r"(mask), "r"(background));
  return bits;
}

template <u32 FLIP, int WORDS> DEVICE Pack<float, 8 * WORDS> dequantized(Pack<u32, WORDS> words, float zero, float scale) {
  Pack<float, 8 * WORDS> values;
#pragma unroll
  for (int i = 0; i < 8 * WORDS; ++i) {
    const u32 shift = i % 4 * 4, power = (150 - shift) << 23, half = (words[i / 8] ^ FLIP) >> i % 8 / 4 * 16;
    values[i] = (__uint_as_float(masked_into(half, 15 << shift, power)) - (__uint_as_float(power) + zero)) * scale;
  }
  return values;
}

// Two at a time, for a model whose own arithmetic is float16.
template <u32 FLIP, int WORDS> DEVICE Pack<f16, 8 * WORDS> dequantized(Pack<u32, WORDS> words, float zero, f16 scale) {
  const u32 offsets = pair_of<f16>(1024 + zero, 64 + zero), scales = __byte_perm(scale.bits, 0, 0x1010);
  Pack<u32, 4 * WORDS> pairs;
#pragma unroll
  for (int i = 0; i < 4 * WORDS; ++i) {
    pairs[i] = masked_into(__byte_perm(words[i / 4] ^ FLIP, 0, i % 4 * 0x1111), 0x00f0000f, 0x54006400);
    asm("sub.rn.f16x2 %0, %0, %1; mul.rn.f16x2 %0, %0, %2;" : "+r"(pairs[i]) : "r"(offsets), "r"(scales));
  }
  return reinterpreted<Pack<f16, 8 * WORDS>>(pairs);
}
