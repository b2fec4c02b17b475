// Hopper's products of four warps, which read their tiles themselves and run while the warps go on.
//
// A warp holds 16 rows of the sums, laid out as mma.sync has them. An Instruction has the sums' width and types:
//   Instruction::run(sums, left, right, adds) takes a descriptor or a fragment on the left.

// Keeps the compiler from moving its own uses of the sums across this point.
template <int ACROSS, class Sum> DEVICE void pin(Pack<Sum, 4> (&sums)[ACROSS]) {
#pragma unroll
  for (int i = 0; i < ACROSS * 4; ++i) {
    if constexpr (is_same<Sum, float>) asm volatile("" : "+f"(sums[i / 4][i % 4])::"memory");
    else asm volatile("" : "+r"(sums[i / 4][i % 4])::"memory");
  }
}
template <class Sums> DEVICE void begin_products(Sums& sums) {
  pin(sums);
  asm volatile("wgmma.fence.sync.aligned;" ::: "memory");
}
DEVICE void commit_products() { asm volatile("wgmma.commit_group.sync.aligned;" ::: "memory"); }
template <int STILL_PENDING, class Sums> DEVICE void await_products(Sums& sums) {
  asm volatile("wgmma.wait_group.sync.aligned %0;" ::"n"(STILL_PENDING) : "memory");
  if constexpr (STILL_PENDING == 0) pin(sums);
}

// The first of a warpgroup's 64 rows. The shuffle tells the compiler that a warp agrees on it.
DEVICE u32 group_row() { return __shfl_sync(~0u, threadIdx.x / 128, 0) * 64; }

// Where a Tile lies, in the 16-byte units of a matrix descriptor. Its swizzle is the hardware's own.
template <class Tile> struct Descriptor {
  static constexpr u32 LINE = Tile::PANEL_CHUNKS, PANEL = Tile::LINES * LINE;
  u32 start;

  DEVICE Descriptor(u32 tile, u32 first_line = 0) : start(((shared_address(0) & 0x3ffff) >> 4) + first_line * LINE + tile / 16) {}

  DEVICE u64 at(u32 step) const {
    constexpr u32 SWIZZLE = LINE == 8 ? 1 : LINE == 4 ? 2 : 3, HIGH = 8 * LINE | SWIZZLE << 30;
    const u32 skipped = Tile::IS_ALONG_DEPTH ? step / 4 * PANEL + step % 4 * 2 : step * Tile::STEP * LINE;
    u64 descriptor;
    asm("mov.b64 %0, {%1, %2};" : "=l"(descriptor) : "r"(start + skipped + (PANEL << 16)), "n"(HIGH));
    return descriptor;
  }
};
