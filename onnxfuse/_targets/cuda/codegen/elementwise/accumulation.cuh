// Calls `update` for each writer that `is_own`, in order. A warp tests many writers at once, and then all its
// lanes take each of its own together.
template <class IsOwn, class Update> DEVICE void for_own_writers(Index writers, IsOwn is_own, Update update) {
  constexpr int LOADS = 8;
  for (Index first = 0; first < writers; first += 32 * LOADS) {
    u32 owned = 0;
#pragma unroll
    for (int i = 0; i < LOADS; ++i) {
      const Index writer = first + 32 * i + threadIdx.x % 32;
      owned |= u32(is_own(at_most(writer, writers - 1)) & (writer < writers)) << i;
    }
    if (!__any_sync(~0u, owned)) continue;
#pragma unroll 1
    for (int i = 0; i < LOADS; ++i)
      for (u32 lanes = __ballot_sync(~0u, owned >> i & 1); lanes; lanes &= lanes - 1) update(first + 32 * i + __ffs(lanes) - 1);
  }
}
