// Hopper's asynchronous warpgroup MMA, in which four warps multiply tiles straight from shared memory.
//
// Each warp holds 16 rows of the accumulators, in the mma.sync layout. An Instruction fixes N and the types:
//   Instruction::run(acc, a, b, scale_d) takes a descriptor or a fragment as `a`.

// Keeps the compiler from moving uses of the accumulators across this point.
template <int MMAS_N, class Acc> DEVICE void fence_operands(Pack<Acc, 4> (&acc)[MMAS_N]) {
#pragma unroll
  for (int i = 0; i < MMAS_N * 4; ++i) {
    if constexpr (is_same<Acc, float>) asm volatile("" : "+f"(acc[i / 4][i % 4])::"memory");
    else asm volatile("" : "+r"(acc[i / 4][i % 4])::"memory");
  }
}
template <class Accumulators> DEVICE void wgmma_fence(Accumulators& acc) {
  fence_operands(acc);
  asm volatile("wgmma.fence.sync.aligned;" ::: "memory");
}
DEVICE void wgmma_commit() { asm volatile("wgmma.commit_group.sync.aligned;" ::: "memory"); }
template <int PENDING, class Accumulators> DEVICE void wgmma_wait(Accumulators& acc) {
  asm volatile("wgmma.wait_group.sync.aligned %0;" ::"n"(PENDING) : "memory");
  if constexpr (PENDING == 0) fence_operands(acc);
}

// The first of a warpgroup's 64 rows. The shuffle tells the compiler that it is warp-uniform.
DEVICE u32 warpgroup_row() { return __shfl_sync(~0u, threadIdx.x / 128, 0) * 64; }

// A Tile's matrix descriptor, in 16-byte units. The Tile's swizzle is the hardware's.
// IN_PLACE steps by 64-bit sums. The value is the same, but ptxas then needs fewer instructions in
// attention's mainloop, and more in a GEMM's.
template <class Tile, bool IN_PLACE = true> struct Descriptor {
  static constexpr u32 LINE = Tile::PANEL_CHUNKS, PANEL = Tile::LINES * LINE;
  u32 start;

  DEVICE Descriptor(u32 tile, u32 first_line = 0)
      : start(((shared_address(0) & 0x3ffff) >> 4) + first_line * LINE + tile / 16) {}

  DEVICE u64 at(u32 step) const {
    constexpr u32 SWIZZLE = LINE == 8 ? 1 : LINE == 4 ? 2 : 3, HIGH = 8 * LINE | SWIZZLE << 30;
    const u32 k_offset = Tile::IS_K_MAJOR ? step / 4 * PANEL + step % 4 * 2 : step * Tile::STEP * LINE;
    u64 descriptor;
    asm("mov.b64 %0, {%1, %2};" : "=l"(descriptor) : "r"(start + (IN_PLACE ? 0 : k_offset) + (PANEL << 16)), "n"(HIGH));
    return descriptor + (IN_PLACE ? k_offset : 0);
  }
};
