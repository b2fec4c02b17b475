// Blocked GEMM. A task computes an MC x NC block of C, one KC block at a time.
//
// The MC x KC block of A, in place or packed, stays in L2 while each panel of B streams past it once and the next
// panel is prefetched. A micro-tile's epilogue runs right after its last KC block.
//
// A panel may have several B operands, whose results one epilogue combines, as in SwiGLU. The generated functors:
//
//   pack_a(call, batch, m0, m1, k0, k1, packed, staging) packs that block of A, with rows PACKED_LDA apart. It has
//     PACKED_A_SIZE(mc) elements of room.
//   locate_a(call, batch, row, &lda) returns a row of A in place, and its leading dimension.
//   operand_count(panel) returns the panel's number of B operands.
//   b_panel(call, batch, panel, operand, k0, k1, packed, staging) returns that k range of one B panel. A prepacked
//     panel is returned in place. Any other is packed into `packed`, or is null if `packed` is null.
//   gemv(call, batch, panel, operand, k0, k1, args, height) replaces b_panel and the microkernel if M <= GEMV_M.
//   adjust_args(call, batch, panel, operand, k0, k1, args, scratch) completes a microkernel's arguments, where A is a
//     patch or B has block scales. A prepacked B leaves `scratch` free.
//   epilogue(call, batch, panel, m0, height, acc, extra) consumes a micro-tile's accumulators. Those of successive
//     operands are `extra.operand_stride` apart.
//
// A B of 16-bit floats is widened by the first micro-tile that reads it, whose microkernel has FIRST_GEMM_TYPE.
// If EXCESS_SIZE, enough rows pay for splitting a panel of bytes as excess.h does, and then use GEMM_TYPE_IF_SPLIT.
//
// For the zero-point correction of 8-bit operands, `extra` has B's column sums if A_ZERO_POINT, and A's row sums if
// B_ZERO_POINT. If B_HAS_SUMS, the former follow each panel's last k.

#define SMALL_B (1 << 17)  // elements
#define MIN_SPLIT_ROWS 10

#if !EXCESS_SIZE
#define split_off_excess(...) (void)0
#endif

#if GEMV_M
#define b_panel(...) (const void*)0
#else
#define gemv(...) (void)0
#endif

INLINE i32 sum_of_bytes(const Element* words, Index count) {
  vi32 acc = {0};
  for (Index i = 0; i < count; i += LANES) {
    const vi32 x = load_i32((const i32*)words + i, index_min(count - i, LANES)), pairs = (x & 0xff00ff) + (x >> 8 & 0xff00ff);
    acc += (pairs & 0xffff) + (pairs >> 16);
  }
  i32 sum = 0;
  EACH_LANE(LANES) sum += acc[lane];
  return sum;
}

// Returns whether all the sums were finite, if it CHECKS_FINITE.
INLINE int run_gemm(const Call* call, Index task, Index m, Index n_panels, Index k, Index mc, Index nc_panels, Index kc) {
  const Index n_blocks = ceil_div(n_panels, nc_panels), m_blocks = ceil_div(m, mc);
  const Index batch = quotient(task, n_blocks * m_blocks), m0 = modulo(quotient(task, n_blocks), m_blocks) * mc;
  const Index first_panel = modulo(task, n_blocks) * nc_panels, end_panel = index_min(first_panel + nc_panels, n_panels);
  const Index rows = index_min(m - m0, mc), tiles = ceil_div(rows, MR);
  const Index min_height = quotient(rows, tiles), tall_tiles = rows - tiles * min_height;
  const int splits = EXCESS_SIZE && rows >= MIN_SPLIT_ROWS && !MICROKERNELS->has_vnni;
  void (*const *gemm)(const MicrokernelArgs*) = MICROKERNELS->gemm[splits ? GEMM_TYPE_IF_SPLIT : GEMM_TYPE];

  // For each panel and operand, the accumulators are one row for B's column sums and then one for each row of A.
  // With a single KC block a micro-tile is finished at once, so all of them reuse the same rows.
  const int one_k_block = k <= kc;
  const Index operand_stride = ((one_k_block ? MR : mc) + 1) * NR;
  Element* const packed_a = (Element*)call->scratch;
  Element* const ones = packed_a + PACKED_A_SIZE(mc);
  Element* const staging = ones + PACK_LD;
  Element* const packed_b = staging + NR * PACK_LD;
  Element* const excess_room = packed_b + MAX_OPERANDS * NR * PACK_LD;
  Element* const a_sums = excess_room + MAX_OPERANDS * EXCESS_SIZE;
  Element* const all_acc = a_sums + ceil_div(mc, NR) * NR;
  if (A_ZERO_POINT && !B_HAS_SUMS) __builtin_memset(ones, 1, PACK_LD * sizeof(Element));

  vf32 nan_unless_finite = {0};
  Index k0 = 0;
  do {
    const Index k1 = index_min(k0 + kc, k), k_elements = (k1 - k0 + K_PACK - 1) / K_PACK;
    Index lda = PACKED_LDA;
    const Element* a = A_IN_PLACE ? locate_a(call, batch, m0, &lda) + k0 / K_PACK : packed_a;
    for (Index row = 0; row < rows && !A_IN_PLACE && (k1 - k0) % K_PACK; ++row) packed_a[row * PACKED_LDA + k_elements - 1] = 0;
    if (!A_IN_PLACE) pack_a(call, batch, m0, m0 + rows, k0, k1, packed_a, staging);
    for (Index row = 0; row < rows && B_ZERO_POINT; ++row)
      a_sums[row] = (k0 ? a_sums[row] : 0) + sum_of_bytes(a + row * lda, k_elements);
    // A small B stays in the cache, so the next task's rows of A are prefetched in its place.
    const int prefetches_a = A_IN_PLACE && n_blocks == 1 && m_blocks > 2 && one_k_block && k && n_panels * k_elements * NR <= SMALL_B;
    for (Index panel = first_panel; panel < end_panel; ++panel) {
      // After the last panel, prefetch the first of the next task, which this thread most likely takes.
      const int operands = operand_count(panel), is_last = panel + 1 == end_panel, to_next_k_block = is_last && k1 < k;
      const Index next = to_next_k_block ? first_panel : panel + 1 < n_panels ? panel + 1 : 0;
      const Index next_k0 = to_next_k_block ? k1 : is_last ? 0 : k0;
      Element* const acc = all_acc + (one_k_block ? 0 : (panel - first_panel) * MAX_OPERANDS * operand_stride);
      MicrokernelArgs args[MAX_OPERANDS];
      Excess excess[MAX_OPERANDS][NR / LANES];
      for (int operand = 0; operand < operands; ++operand) {
        Element* const own_b = packed_b + operand * NR * PACK_LD;
        const void* b = b_panel(call, batch, panel, operand, k0, k1, own_b, staging);
        const void* prefetch = operand < operand_count(next) ? b_panel(call, batch, next, operand, next_k0, 0, 0, 0) : 0;
        const Index step = prefetch ? index_min(ceil_div(2 * NR * B_BYTES, tiles), 64) : 0;
        args[operand] = (MicrokernelArgs){ones, b, acc + operand * operand_stride, k_elements, lda, NR, k0 > 0,
                                          prefetch ? prefetch : b, 0};
        if (A_ZERO_POINT && !B_HAS_SUMS) gemm[1](args + operand);
        if (A_ZERO_POINT && B_HAS_SUMS && k1 == k)
          __builtin_memcpy(args[operand].c, (const Element*)b + k_elements * NR, NR * sizeof(Element));
        if (splits) {
          split_off_excess(b, k_elements, own_b, excess_room + operand * EXCESS_SIZE, excess[operand]);
          args[operand].b = own_b, args[operand].excess = excess[operand];
        }
        args[operand].prefetch_step = step;
        if (prefetches_a && !operand) {
          const Index share = rows * lda / n_panels;
          args->prefetch = (const char*)(a + rows * lda + panel * share);
          args->prefetch_step = index_min(ceil_div(share * sizeof(Element) * K_PER_PREFETCH, tiles * k_elements), 64);
        }
        adjust_args(call, batch, panel, operand, k0, k1, args + operand, own_b);
      }
      for (Index tile = 0, row = 0; tile < tiles; ++tile) {
        const Index height = min_height + (tile < tall_tiles);
        Element* const tile_acc = acc + (one_k_block ? 1 : 1 + row) * NR;
        for (int operand = 0; operand < operands; ++operand) {
          args[operand].a = a + row * lda, args[operand].c = tile_acc + operand * operand_stride;
          if (GEMV_M) gemv(call, batch, panel, operand, k0, k1, args + operand, height);
          else if (FIRST_GEMM_TYPE == GEMM_TYPE || tile) gemm[height](args + operand);
          else {
            args[operand].widened = tiles > 1 ? (f32*)packed_b + operand * NR * PACK_LD : 0;
            MICROKERNELS->gemm[FIRST_GEMM_TYPE][height](args + operand);
            args[operand].b = args[operand].widened;
          }
          args[operand].prefetch += k_elements / K_PER_PREFETCH * args[operand].prefetch_step;
        }
        for (int operand = 0; operand < operands && CHECKS_FINITE; ++operand)
          for (Index i = 0; i < height * NR; i += LANES) nan_unless_finite += 0 * load_f32((f32*)args[operand].c + i, LANES);
        if (k1 == k) epilogue(call, batch, panel, m0 + row, height, tile_acc, (EpilogueArgs){operand_stride, a_sums + row, acc});
        row += height;
      }
    }
    k0 = k1;
  } while (k0 < k);
  return !any_lane(nan_unless_finite != 0);
}
