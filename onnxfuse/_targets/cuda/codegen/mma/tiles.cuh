// Operand tiles in shared memory.

// Hopper's swizzles repeat every 1024 bytes of the address itself.
extern __shared__ __align__(1024) char shared_memory[];

template <class T> using SumOf = Choose<is_same<T, i8> || is_same<T, u8>, i32, Choose<sizeof(T) <= 2, float, T>>;

DEVICE u32 lane_id() { return threadIdx.x % 32; }
DEVICE u32 shared_address(u32 offset) { return u32(__cvta_generic_to_shared(shared_memory)) + offset; }
template <class T> DEVICE T& shared_at(u32 offset) { return *reinterpret_cast<T*>(shared_memory + offset); }

// Starts copying N elements to shared memory, or zeros if not `inside`.
template <int N, class T> DEVICE void copy_async(u32 to, const T* from, bool inside) {
  constexpr int BYTES = N * sizeof(T);
#if __CUDA_ARCH__ < 800
  shared_at<Pack<T, N>>(to) = load_if<N>(inside, from);
#else
  const u32 address = shared_address(to), bytes = inside ? BYTES : 0;
  if constexpr (BYTES == 16)
    asm volatile("cp.async.cg.shared.global [%0], [%1], 16, %2;" ::"r"(address), "l"(from), "r"(bytes));
  else if constexpr (BYTES >= 4)
    asm volatile("cp.async.ca.shared.global [%0], [%1], %3, %2;" ::"r"(address), "l"(from), "r"(bytes), "n"(BYTES));
  else {  // too narrow for the copy unit
    using Bits = Choose<BYTES == 2, u16, u8>;
    shared_at<Bits>(to) = inside ? __ldg(reinterpret_cast<const Bits*>(from)) : 0;
  }
#endif
}
// The same, with `fill` where the tile is `inside` its operand but not `in_memory`.
template <int N, class T> DEVICE void copy_or_fill(u32 to, const T* from, bool inside, bool in_memory, T fill) {
  if (!inside || in_memory) return copy_async<N>(to, from, inside);
  Pack<T, N> fills;
#pragma unroll
  for (int i = 0; i < N; ++i) fills[i] = fill;
  shared_at<Pack<T, N>>(to) = fills;
}
// pointer + count in one instruction; left to itself, the compiler regroups the sum and needs four.
template <class T> DEVICE const T* advanced(const T* pointer, Index count) {
  if constexpr (sizeof(Index) == 8) return pointer + count;
  asm("mad.wide.s32 %0, %1, %2, %0;" : "+l"(pointer) : "r"(int(count)), "n"(int(sizeof(T))));
  return pointer;
}
DEVICE void commit_copies() {
#if __CUDA_ARCH__ >= 800
  asm volatile("cp.async.commit_group;");
#endif
}
// wgmma and TMA see what threads wrote to shared memory only after this.
DEVICE void publish_tiles() { asm volatile("fence.proxy.async.shared::cta;" ::: "memory"); }
template <int STILL_PENDING, bool FOR_WGMMA = false> DEVICE void await_copies() {
#if __CUDA_ARCH__ >= 800
  asm volatile("cp.async.wait_group %0;" ::"n"(STILL_PENDING) : "memory");
#endif
  if constexpr (FOR_WGMMA) publish_tiles();
  __syncthreads();
}

template <class T> DEVICE u32 pair_of(float low, float high) {
#if __CUDA_ARCH__ < 800
  return __byte_perm(narrow<T>(low).bits, narrow<T>(high).bits, 0x5410);
#else
  u32 pair;
  if constexpr (is_same<T, f16>) asm("cvt.rn.f16x2.f32 %0, %2, %1;" : "=r"(pair) : "f"(low), "f"(high));
  else asm("cvt.rn.bf16x2.f32 %0, %2, %1;" : "=r"(pair) : "f"(low), "f"(high));
  return pair;
#endif
}

// Tensor cores would truncate, which is ten times less accurate.
DEVICE u32 round_to_tf32(u32 bits) {
#if __CUDA_ARCH__ >= 900
  asm("cvt.rn.tf32.f32 %0, %1;" : "=r"(bits) : "f"(__uint_as_float(bits)));
#else
  asm("cvt.rna.tf32.f32 %0, %1;" : "=r"(bits) : "f"(__uint_as_float(bits)));
#endif
  return bits;
}
DEVICE float to_tf32(float x) { return __uint_as_float(round_to_tf32(__float_as_uint(x))); }

// EXTENT rows or columns of a product by DEPTH terms of its sum. Lines of the tile run along the
// depth or across it, as they do in global memory, and are filled WIDTH elements at a time.
// The 16-byte chunks of each line are swizzled, so that the reads below meet no bank conflict, and lines
// longer than 128 bytes are cut into panels. wgmma and TMA know the same layout.
// With PAIRED, a tf32 step takes its terms in the order 0 2 4 6 1 3 5 7, in which sums are held.
template <class T, int EXTENT, int DEPTH, bool ALONG_DEPTH, int WIDTH, bool ROUNDED = false, bool PAIRED = false>
struct Tile {
  using Element = T;
  static constexpr int CHUNK = 16 / sizeof(T), STEP = 2 * CHUNK, STEPS = DEPTH / STEP;
  static constexpr int LINES = ALONG_DEPTH ? EXTENT : DEPTH, LENGTH = ALONG_DEPTH ? DEPTH : EXTENT;
  static constexpr int CHUNKS = LENGTH / CHUNK;
  static constexpr int PITCH = CHUNKS <= 2 ? 2 : CHUNKS <= 4 ? 4 : (CHUNKS + 7) / 8 * 8;
  static constexpr int PANEL_CHUNKS = PITCH < 8 ? PITCH : 8, PANEL_BYTES = LINES * PANEL_CHUNKS * 16;
  static constexpr int BYTES = LINES * PITCH * 16, PIECE_EXTENT = ALONG_DEPTH ? 1 : WIDTH;
  static constexpr bool IS_ALONG_DEPTH = ALONG_DEPTH;

  // `first_line` is a multiple of 8, which the swizzle ignores.
  static DEVICE u32 offset(u32 first_line, u32 line, u32 place) {
    constexpr int SPREAD = !ALONG_DEPTH && sizeof(T) == 4 && !PAIRED ? 2 : 1;
    const u32 swizzle = PITCH >= 8 ? line * SPREAD % 8 : line * PITCH / 8 * SPREAD % PITCH;
    const u32 panel = PITCH > 8 ? place / (8 * CHUNK) : 0, chunk = (PITCH > 8 ? place / CHUNK % 8 : place / CHUNK) ^ swizzle;
    return first_line * PANEL_CHUNKS * 16 + (panel * PANEL_BYTES + (line * PANEL_CHUNKS + chunk) * 16 + place % CHUNK * sizeof(T));
  }

  template <int THREADS> static constexpr int TURNS = (LINES * (LENGTH / WIDTH) + THREADS - 1) / THREADS;
  // Unrolling lets each piece keep its address in registers, of which narrow pieces would need too many.
  template <int THREADS> static constexpr bool UNROLLED = TURNS<THREADS> <= 8;

  // Calls visit(turn, shared offset, place along the extent, place along the depth) for this thread's pieces.
  template <int THREADS, class Visit> static DEVICE void each_piece(u32 tile, Visit visit) {
    constexpr int PER_LINE = LENGTH / WIDTH;
    constexpr bool WHOLE_LINES = THREADS % (8 * PER_LINE) == 0;
#pragma unroll(UNROLLED<THREADS> ? TURNS<THREADS> : 8)
    for (u32 turn = 0; turn < TURNS<THREADS>; ++turn) {
      const u32 piece = threadIdx.x + (WHOLE_LINES ? 0 : turn * THREADS);
      const u32 first_line = WHOLE_LINES ? turn * (THREADS / PER_LINE) : 0;
      const u32 line = piece / PER_LINE, place = piece % PER_LINE * WIDTH;
      if (LINES * PER_LINE % THREADS == 0 || first_line + line < LINES) {
        // A signed sum, whose constant part the compiler may move into an address.
        const Index own = Index(first_line) + Index(line);
        const u32 to = tile + offset(first_line, line, place);
        if constexpr (ALONG_DEPTH) visit(turn, to, own, place);
        else visit(turn, to, place, own);
      }
    }
  }

  // The address of (first_line + line, place), and `lines` and `places` further on. The swizzle repeats
  // every 8 lines and 8 chunks, so reads that far apart share one register. The last sum is in PTX,
  // since in C++ it would become an `or`, which cannot be folded into an instruction's offset.
  static DEVICE u32 address(u32 tile, u32 first_line, u32 line, u32 place, u32 lines, u32 places) {
    const u32 near = places % (8 * CHUNK);
    // Along the depth a step only flips bits of the first step's address, which no compiler finds out.
    u32 sum = ALONG_DEPTH ? (shared_address(offset(first_line, line, place)) ^ near * u32(sizeof(T))) + tile
                          : shared_address(tile + offset(first_line, line, place + near));
    asm("add.u32 %0, %0, %1;" : "+r"(sum) : "r"(u32(lines * PANEL_CHUNKS * 16 + places / (8 * CHUNK) * PANEL_BYTES)));
    return sum;
  }

  // One step of the 16 rows or columns from `first + ahead` on, as the registers that mma.sync takes:
  // one left operand, or two right operands. `ahead` and `step` are known at compile time.
  template <bool IS_LEFT> static DEVICE void load_fragment(u32 (&to)[4], u32 tile, u32 first, u32 ahead, u32 step) {
    const u32 lane = lane_id();
    if constexpr (ALONG_DEPTH || sizeof(T) == 2) {
      const u32 far = IS_LEFT ? lane / 8 % 2 : lane / 16, deep = IS_LEFT ? lane / 16 : lane / 8 % 2;
      if constexpr (ALONG_DEPTH) {
        const u32 from = address(tile, first, far * 8 + lane % 8, deep * CHUNK, ahead, step * STEP);
        asm volatile("ldmatrix.sync.aligned.m8n8.x4.shared.b16 {%0, %1, %2, %3}, [%4];"
                     : "=r"(to[0]), "=r"(to[1]), "=r"(to[2]), "=r"(to[3]) : "r"(from));
      } else {
        const u32 from = address(tile, 0, deep * 8 + lane % 8, first + far * 8, step * STEP, ahead);
        asm volatile("ldmatrix.sync.aligned.m8n8.x4.trans.shared.b16 {%0, %1, %2, %3}, [%4];"
                     : "=r"(to[0]), "=r"(to[1]), "=r"(to[2]), "=r"(to[3]) : "r"(from));
      }
    } else {
#pragma unroll
      for (u32 i = 0; i < 4; ++i) {
        const u32 far = IS_LEFT ? i % 2 : i / 2, deep = IS_LEFT ? i / 2 : i % 2;
        const u32 term = PAIRED ? lane % 4 * 2 + deep : lane % 4, skipped = step * STEP + (PAIRED ? 0 : deep * 4);
        const u32 from = address(tile, 0, term, first + lane / 4, skipped, ahead + far * 8);
        asm volatile("ld.shared.b32 %0, [%1];" : "=r"(to[i]) : "r"(from));
      }
    }
  }

  static DEVICE void round_fragment(u32 (&fragment)[4]) {
    if constexpr (sizeof(T) == 4 && !ROUNDED)
#pragma unroll
      for (int i = 0; i < 4; ++i) fragment[i] = round_to_tf32(fragment[i]);
  }

  // One chunk of terms of row or column `first + place`.
  static DEVICE Pack<T, CHUNK> load_terms(u32 tile, u32 first, u32 place, u32 depth) {
    if constexpr (ALONG_DEPTH) return shared_at<Pack<T, CHUNK>>(tile + offset(first, place, depth));
    Pack<T, CHUNK> terms;
#pragma unroll
    for (int i = 0; i < CHUNK; ++i) terms[i] = shared_at<T>(tile + offset(0, depth + i, first + place));
    return terms;
  }
};
