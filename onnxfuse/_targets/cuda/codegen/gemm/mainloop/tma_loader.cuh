// Fills one operand's k-tiles by TMA. One thread issues each copy, and what is out of bounds is zero-filled.
// batch_coordinates(batch) gives the tensor map's coordinates after K and M or N.
template <class Tile, int RANK, class BatchCoordinates> struct TmaLoader {
  static constexpr u32 TMA_BYTES = Tile::BYTES;
  const TensorMap& map;
  BatchCoordinates batch_coordinates;
  int first;
  Pack<int, 4> outer;

  DEVICE void start(Index batch, Index first_line, Index) { first = first_line, outer = batch_coordinates(batch); }
  DEVICE void fill(u32, Index) const {}

  DEVICE void issue_tma(u32 tile, int k_tile, u32 mbarrier) const {
    tma_load<RANK>(tile, map, {k_tile * Tile::LENGTH, first, outer[0], outer[1], outer[2]}, {mbarrier});
  }
  DEVICE void issue_multicast(u32 tile, int k_tile, u32 mbarrier, u16 blocks) const {
    tma_multicast<RANK>(tile, map, {k_tile * Tile::LENGTH, first, outer[0], outer[1], outer[2]}, {mbarrier}, blocks);
  }
};

template <class Tile, int RANK, class BatchCoordinates>
DEVICE auto tma_loader(const TensorMap& map, BatchCoordinates batch_coordinates) {
  return TmaLoader<Tile, RANK, BatchCoordinates>{map, batch_coordinates};
}

template <class LoaderA, class LoaderB> DEVICE void prefetch_tensor_maps(const LoaderA& loader_a, const LoaderB& loader_b) {
  if constexpr (LoaderA::TMA_BYTES > 0) prefetch_tensor_map(loader_a.map);
  if constexpr (LoaderB::TMA_BYTES > 0) prefetch_tensor_map(loader_b.map);
}
