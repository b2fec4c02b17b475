// Operands that are quantized in blocks along K, for the mma.sync mainloop.
//
// Each MMA step lies within one block of A and one of B. Its integer sums are multiplied by both scales, and added in
// float32. A k-tile's scales follow its codes in shared memory, one for each step and each row or column.
//
//   scale(batch, row or column, k_tile, k) gives the scale of the block that holds that k.

template <class Codes> struct ScaledTile : Codes {
  static constexpr int SCALES = Codes::STEPS * Codes::LINES, BYTES = Codes::BYTES + SCALES * sizeof(float);

  template <int N> static DEVICE Pack<float, N>& scales(u32 tile, u32 step, u32 line) {
    return shared_at<Pack<float, N>>(tile + Codes::BYTES + (step * Codes::LINES + line) * sizeof(float));
  }
};

template <class Codes, int THREADS, class Loader, class Scale> struct ScaledLoader : Loader {
  using Tile = ScaledTile<Codes>;
  Scale scale;
  Index K;

  DEVICE void fill(u32 tile, Index k_tile) const {
    Loader::fill(tile, k_tile);
#pragma unroll
    for (u32 iteration = 0; iteration < (Tile::SCALES + THREADS - 1) / THREADS; ++iteration) {
      const u32 place = threadIdx.x + iteration * THREADS, step = place / Tile::LINES, line = place % Tile::LINES;
      if (Tile::SCALES % THREADS && place >= Tile::SCALES) break;
      const Index k = step * Tile::STEP;
      const bool is_inside = k_tile * Tile::LENGTH + k < K;
      Tile::template scales<1>(tile, step, line)[0] = is_inside ? scale(this->batch, this->clamped(line), k_tile, k) : 0;
    }
  }
};

template <class Codes, int THREADS, class Loader, class Scale> DEVICE auto scaled_loader(Loader loader, Scale scale, Index K) {
  return ScaledLoader<Codes, THREADS, Loader, Scale>{loader, scale, K};
}

// As WarpMma.
template <class TileA, class TileB, int WARP_M, int WARP_N> struct ScaledWarpMma {
  using T = float;
  using Codes = WarpMma<Math::Byte, TileA, TileB, WARP_M, WARP_N>;
  static constexpr int MMAS_M = Codes::MMAS_M, MMAS_N = Codes::MMAS_N;
  using Accumulators = Pack<float, 4>[MMAS_M][MMAS_N];

  struct Fragments {
    typename Codes::Fragments codes;
    float a_scales[MMAS_M * 2];
    Pack<float, 2> b_scales[MMAS_N];

    DEVICE void load(u32 tile_a, u32 row, u32 tile_b, u32 column, int step) {
      codes.load(tile_a, row, tile_b, column, step);
#pragma unroll
      for (int i = 0; i < MMAS_M * 2; ++i)
        a_scales[i] = ScaledTile<TileA>::template scales<1>(tile_a, step, row + i * 8 + lane_id() / 4)[0];
#pragma unroll
      for (int j = 0; j < MMAS_N; ++j)
        b_scales[j] = ScaledTile<TileB>::template scales<2>(tile_b, step, column + j * 8 + lane_id() % 4 * 2);
    }

    // A sum that starts at the bits of 1.5 * 2^23 is a float already, which spares the slow conversion.
    DEVICE void multiply_into(Accumulators& acc) {
      constexpr i32 START = 0x4b400000;
#pragma unroll
      for (int i = 0; i < MMAS_M; ++i)
#pragma unroll
        for (int j = 0; j < MMAS_N; ++j) {
          Pack<i32, 4> sums = {START, START, START, START};
          mma<i8, i8>(sums, codes.a[i], codes.b[j / 2], j % 2);
#pragma unroll
          for (int k = 0; k < 4; ++k) {
            const float sum = __int_as_float(sums[k]) - __int_as_float(START);
            acc[i][j][k] = fmaf(sum * b_scales[j][k % 2], a_scales[i * 2 + k / 2], acc[i][j][k]);
          }
        }
    }
  };
};
