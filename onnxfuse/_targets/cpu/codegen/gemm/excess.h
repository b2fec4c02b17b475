// Without VNNI, x86 multiplies bytes twice as fast if it may add each pair of products in 16 bits. That can saturate only
// where a pair of B sums to over 128 in magnitude, which is rare in trained weights. So each such pair gives up its second
// byte, and the microkernel multiplies the vectors of those bytes afterwards.

// `to` may be `panel`. `room` is for EXCESS_SIZE words.
INLINE void split_off_excess(const i32* panel, Index k, i32* to, i32* room, Excess excess[NR / LANES]) {
  typedef i16 Pairs __attribute__((vector_size(sizeof(vi32))));
  i32* const places = room + NR * PACK_LD;
  Index counts[NR / LANES] = {0};
  for (Index i = 0; i < k; ++i)
    UNROLLED for (int vector = 0; vector < NR / LANES; ++vector) {
      const vi32 words = load_i32(panel + i * NR + vector * LANES, LANES);
      Pairs sums;
      __asm__("vpmaddubsw %2, %1, %0\nvpabsw %0, %0" : "=v"(sums) : "v"(splat_i32(0x01010101)), "v"(words));
      const vi32 moved = words & (vi32)(sums > 128) & (i32)0xff00ff00;
      const Index slot = vector * PACK_LD + counts[vector];
      store_i32(to + i * NR + vector * LANES, words ^ moved, LANES);
      store_i32(room + slot * LANES, moved, LANES);
      places[slot] = i, counts[vector] += any_lane(moved != 0);
    }
  UNROLLED for (int vector = 0; vector < NR / LANES; ++vector)
    excess[vector] = (Excess){room + vector * PACK_LD * LANES, places + vector * PACK_LD, counts[vector]};
}
