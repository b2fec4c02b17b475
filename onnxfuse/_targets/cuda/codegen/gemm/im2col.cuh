// The loader of a convolution's A operand by TMA in im2col mode. Needs pipeline.cuh.

// A k-tile is one tap, and a range of its channels. One copy loads it for the tile's consecutive output
// pixels, across lines and images, with zeros for the padding and past the last image.
//   pixel(batch, row) gives the coordinates (c, w, [h, [d,]] n) of that row's window.
//   tap(k_tile) gives the k-tile's first channel, and then its offsets (w, h, d) in the window.
template <class Tile, int RANK, class Pixel, class Tap> struct Im2colLoader {
  static constexpr u32 TMA_BYTES = Tile::BYTES;
  const TensorMap& map;
  Pixel pixel;
  Tap tap;
  Pack<int, 5> at;

  DEVICE void start(Index batch, Index first_line, Index) { at = pixel(batch, first_line); }
  DEVICE void fill(u32, Index) const {}

#define TMA_IM2COL(DIMENSIONS, COORDINATES, OFFSETS)                                                              \
  asm volatile("cp.async.bulk.tensor." DIMENSIONS ".shared::cluster.global.im2col.mbarrier::complete_tx::bytes"   \
               " [%0], [%1, {" COORDINATES "}], [%2], {" OFFSETS "};"                                             \
               ::"r"(shared_address(tile)), "l"(&map), "r"(mbarrier), "r"(at[0] + offsets[0]), "r"(at[1]),        \
               "r"(at[2]), "r"(at[3]), "r"(at[4]), "h"(u16(offsets[1])), "h"(u16(offsets[2])), "h"(u16(offsets[3])) \
               : "memory")
  DEVICE void issue_tma(u32 tile, Index k_tile, u32 mbarrier) const {
    const Pack<int, 4> offsets = tap(k_tile);
    if constexpr (RANK == 3) TMA_IM2COL("3d", "%3, %4, %5", "%8");
    else if constexpr (RANK == 4) TMA_IM2COL("4d", "%3, %4, %5, %6", "%8, %9");
    else TMA_IM2COL("5d", "%3, %4, %5, %6, %7", "%8, %9, %10");
  }
};

template <class Tile, int RANK, class Pixel, class Tap>
DEVICE auto im2col_loader(const TensorMap& map, Pixel pixel, Tap tap) {
  return Im2colLoader<Tile, RANK, Pixel, Tap>{map, pixel, tap};
}
