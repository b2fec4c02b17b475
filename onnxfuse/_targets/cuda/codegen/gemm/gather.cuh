// The loader of a convolution's A operand whose k-tiles have no contiguous vectors, such as an NCHW image.

// The part of one line of a K-major tile that starts at `first_k`.
template <class Tile> struct TileRun {
  using T = typename Tile::Element;
  u32 tile, line, first_k;

  // Stores the run's 16-byte vector at `k`, narrowed to the tile's type.
  template <class Value> DEVICE void put(u32 k, const Pack<Value, Tile::CHUNK>& values) const {
    const u32 to = tile + Tile::offset(0, line, first_k + k);
    if constexpr (sizeof(T) == 2 && is_same<Value, float>) {
      Pack<u32, 4> pairs;
#pragma unroll
      for (int i = 0; i < 4; ++i) pairs[i] = pack_pair<T>(values[2 * i], values[2 * i + 1]);
      shared_at<Pack<u32, 4>>(to) = pairs;
    } else {
      Pack<T, Tile::CHUNK> vector;
#pragma unroll
      for (int i = 0; i < Tile::CHUNK; ++i) vector[i] = narrow<T>(values[i]);
      shared_at<Pack<T, Tile::CHUNK>>(to) = vector;
    }
  }
};

// Each thread gathers a run of RUN consecutive k of one row in registers. A warp takes neighbouring rows,
// which are neighbouring pixels, so its loads coalesce.
//   gather(to, batch, row, run) puts the elements from k = run * RUN on, and zeros past the end of K.
template <class Tile, int THREADS, int RUN, class Gather> struct GatherLoader {
  static constexpr u32 TMA_BYTES = 0, RUNS_PER_LINE = Tile::LENGTH / RUN, RUNS = Tile::LINES * RUNS_PER_LINE;
  Gather gather;
  Index batch, first, count;

  DEVICE void start(Index batch_index, Index first_line, Index lines) {
    batch = batch_index, first = first_line, count = lines;
  }

  DEVICE void fill(u32 tile, Index k_tile) const {
#pragma unroll 1
    for (u32 done = 0; done < RUNS; done += THREADS) {
      const u32 line = (done + threadIdx.x) % Tile::LINES, run = (done + threadIdx.x) / Tile::LINES;
      // Past the edge of M the last row is read again. Those results are never stored.
      const Index row = at_most(first + Index(line), count - 1);
      if (RUNS % THREADS == 0 || run < RUNS_PER_LINE)
        gather(TileRun<Tile>{tile, line, run * RUN}, batch, row, k_tile * RUNS_PER_LINE + run);
    }
  }
  DEVICE void issue_tma(u32, Index, u32) const {}
};

template <class Tile, int THREADS, int RUN, class Gather> DEVICE auto gather_loader(Gather gather) {
  return GatherLoader<Tile, THREADS, RUN, Gather>{gather};
}
