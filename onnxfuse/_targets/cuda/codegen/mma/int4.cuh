// Dequantizes int4, two to a byte, as (q - zero) * scale without the slow int-to-float conversion.
//
// Placing q in the mantissa of a power of two gives that power plus q. FLIP turns signed values into
// unsigned ones. The results equal those of the plain arithmetic, bit for bit.

DEVICE u32 and_or(u32 bits, u32 mask, u32 background) {
  asm("lop3.b32 %0, %0, %1, %2, 0xea;" : "+r"(bits) : "r"(mask), "r"(background));
  return bits;
}

template <u32 FLIP, int WORDS>
DEVICE Pack<float, 8 * WORDS> dequantize_int4(Pack<u32, WORDS> words, float zero, float scale) {
  Pack<float, 8 * WORDS> values;
#pragma unroll
  for (int i = 0; i < 8 * WORDS; ++i) {
    const u32 shift = i % 4 * 4, power = (150 - shift) << 23, half = (words[i / 8] ^ FLIP) >> i % 8 / 4 * 16;
    values[i] = (__uint_as_float(and_or(half, 15 << shift, power)) - (__uint_as_float(power) + zero)) * scale;
  }
  return values;
}

// The f16x2 version, for a model that dequantizes in float16.
template <u32 FLIP, int WORDS>
DEVICE Pack<f16, 8 * WORDS> dequantize_int4(Pack<u32, WORDS> words, float zero, f16 scale) {
  const u32 offsets = pack_pair<f16>(1024 + zero, 64 + zero), scales = __byte_perm(scale.bits, 0, 0x1010);
  Pack<u32, 4 * WORDS> pairs;
#pragma unroll
  for (int i = 0; i < 4 * WORDS; ++i) {
    pairs[i] = and_or(__byte_perm(words[i / 4] ^ FLIP, 0, i % 4 * 0x1111), 0x00f0000f, 0x54006400);
    asm("sub.rn.f16x2 %0, %0, %1; mul.rn.f16x2 %0, %0, %2;" : "+r"(pairs[i]) : "r"(offsets), "r"(scales));
  }
  return bit_cast<Pack<f16, 8 * WORDS>>(pairs);
}
