// An epilogue that runs on the accumulators where they are, and stores its results by TMA.

// A warp's 16 x TILE_N subtile, whose results have the type T.
template <class Acc, class T, int TILE_N> struct FragmentTile {
  static constexpr int ROWS = 16, COLUMNS = TILE_N;
  static constexpr u32 BUFFER_BYTES = ROWS * 128;  // each consumer warp has two, from byte 0 on
  Index batch, row, column, M;
  const Pack<Acc, 4> (&fragments)[TILE_N / 8];

  // Stores epilogue(batch, row, column, acc) for the part that starts at column `start`, a multiple of TILE_N, and
  // has N columns in each of its INTERLEAVE GEMMs. acc[gemm] is a pair of columns. `outer` has the tensor map's
  // coordinates after N and M, and `buffer` alternates from one call to the next.
  template <int INTERLEAVE, int RANK, class Epilogue>
  DEVICE void store(Index start, Index N, const TensorMap& map, Pack<int, 4> outer, u32& buffer, Epilogue epilogue) const {
    constexpr int PART_N = TILE_N / INTERLEAVE, MMAS_N = PART_N / 8;
    using Box = Tile<T, ROWS, PART_N, true, 2>;
    const Index first = (column - start) / INTERLEAVE;
    if (first < 0 || first >= N) return;

    // Past an edge the last row or pair of columns is read again, and TMA drops the results.
    Pack<T, 2> results[MMAS_N][2];
#pragma unroll
    for (int j = 0; j < MMAS_N; ++j)
#pragma unroll
      for (int i = 0; i < 2; ++i) {
        Pack<Acc, 2> acc[INTERLEAVE];
#pragma unroll
        for (int gemm = 0; gemm < INTERLEAVE; ++gemm)
          acc[gemm] = {fragments[j * INTERLEAVE + gemm][i * 2], fragments[j * INTERLEAVE + gemm][i * 2 + 1]};
        const Index pair = first + Index(lane_id() % 4 * 2) + j * 8;
        results[j][i] = epilogue(batch, at_most(row + i * 8 + lane_id() / 4, M - 1), N % PART_N ? at_most(pair, N - 2) : pair, acc);
      }

    buffer ^= 1;
    const u32 box = ((warp_index() - 4) * 2 + buffer) * BUFFER_BYTES;
    tma_store_wait<1>();
    __syncwarp();
    if constexpr (sizeof(T) == 2) {
#pragma unroll
      for (int j = 0; j < MMAS_N; j += 2)
        asm volatile("stmatrix.sync.aligned.m8n8.x4.shared.b16 [%0], {%1, %2, %3, %4};"
                     ::"r"(shared_address(box + Box::offset(0, lane_id() % 16, (j + lane_id() / 16) * 8))),
                     "r"(bit_cast<u32>(results[j][0])), "r"(bit_cast<u32>(results[j][1])),
                     "r"(bit_cast<u32>(results[j + 1][0])), "r"(bit_cast<u32>(results[j + 1][1])) : "memory");
    } else {
#pragma unroll
      for (int i = 0; i < MMAS_N * 2; ++i)
        shared_at<Pack<T, 2>>(box + Box::offset(i % 2 * 8, lane_id() / 4, i / 2 * 8 + lane_id() % 4 * 2)) = results[i / 2][i % 2];
    }
    fence_proxy_async();
    __syncwarp();
    if (elect_one()) {
      tma_store<RANK>(map, {first, row, outer[0], outer[1], outer[2]}, box);
      tma_store_commit();
    }
  }
};

template <class Output> constexpr bool STORES_BY_TMA = false;
template <class Acc, class T, int TILE_N> constexpr bool STORES_BY_TMA<FragmentTile<Acc, T, TILE_N>> = true;
