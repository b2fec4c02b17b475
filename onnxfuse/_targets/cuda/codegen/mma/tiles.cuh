// Operand tiles in shared memory.

// Hopper's swizzles repeat every 1024 bytes of the address itself.
extern __shared__ __align__(1024) char shared_memory[];

template <class T>
using AccumulatorOf = Conditional<is_same<T, i8> || is_same<T, u8>, i32, Conditional<sizeof(T) <= 2, float, T>>;

DEVICE u32 lane_id() { return threadIdx.x % 32; }
DEVICE u32 shared_address(u32 offset) { return u32(__cvta_generic_to_shared(shared_memory)) + offset; }
template <class T> DEVICE T& shared_at(u32 offset) { return *reinterpret_cast<T*>(shared_memory + offset); }

// Starts a cp.async of N elements to shared memory, which zero-fills if not `inside`.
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
  else {  // too narrow for cp.async
    using Bits = Conditional<BYTES == 2, u16, u8>;
    shared_at<Bits>(to) = inside ? __ldg(reinterpret_cast<const Bits*>(from)) : 0;
  }
#endif
}
// The same, but writes `fill` for padding: an element `inside` the operand that is not `in_memory`.
template <int N, class T> DEVICE void copy_or_fill(u32 to, const T* from, bool inside, bool in_memory, T fill) {
  if (!inside || in_memory) return copy_async<N>(to, from, inside);
  Pack<T, N> fills;
#pragma unroll
  for (int i = 0; i < N; ++i) fills[i] = fill;
  shared_at<Pack<T, N>>(to) = fills;
}
// pointer + count in one instruction; left to itself, the compiler regroups the sum and needs four.
template <class T> DEVICE const T* pointer_add(const T* pointer, Index count) {
  if constexpr (sizeof(Index) == 8) return pointer + count;
  asm("mad.wide.s32 %0, %1, %2, %0;" : "+l"(pointer) : "r"(int(count)), "n"(int(sizeof(T))));
  return pointer;
}
DEVICE void cp_async_commit() {
#if __CUDA_ARCH__ >= 800
  asm volatile("cp.async.commit_group;");
#endif
}
// wgmma and TMA see what threads wrote to shared memory only after this.
DEVICE void fence_proxy_async() { asm volatile("fence.proxy.async.shared::cta;" ::: "memory"); }
template <int PENDING, bool FOR_WGMMA = false> DEVICE void cp_async_wait() {
#if __CUDA_ARCH__ >= 800
  asm volatile("cp.async.wait_group %0;" ::"n"(PENDING) : "memory");
#endif
  if constexpr (FOR_WGMMA) fence_proxy_async();
  __syncthreads();
}

template <class T> DEVICE u32 pack_pair(float low, float high) {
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

// A TILE_MN x TILE_K tile of operand A or B. It is K-major or MN-major, as the operand is in global memory,
// and is filled in vectors of WIDTH elements. A line is a run along the major axis. The 16-byte chunks of
// each line are swizzled to avoid bank conflicts, and lines longer than 128 bytes are cut into panels. wgmma
// and TMA use the same layout.
// With PAIRED, a tf32 MMA step takes k in the order 0 2 4 6 1 3 5 7, which matches the accumulator layout.
template <class T, int TILE_MN, int TILE_K, bool K_MAJOR, int WIDTH, bool ROUNDED = false, bool PAIRED = false>
struct Tile {
  using Element = T;
  static constexpr int CHUNK = 16 / sizeof(T), STEP = 2 * CHUNK, STEPS = TILE_K / STEP;
  static constexpr int LINES = K_MAJOR ? TILE_MN : TILE_K, LENGTH = K_MAJOR ? TILE_K : TILE_MN;
  static constexpr int CHUNKS = LENGTH / CHUNK;
  static constexpr int PITCH = CHUNKS <= 2 ? 2 : CHUNKS <= 4 ? 4 : (CHUNKS + 7) / 8 * 8;
  static constexpr int PANEL_CHUNKS = PITCH < 8 ? PITCH : 8, PANEL_BYTES = LINES * PANEL_CHUNKS * 16;
  static constexpr int BYTES = LINES * PITCH * 16, VECTOR_MN = K_MAJOR ? 1 : WIDTH;
  static constexpr bool IS_K_MAJOR = K_MAJOR;

  // `first_line` is a multiple of 8, which the swizzle ignores.
  static DEVICE u32 offset(u32 first_line, u32 line, u32 position) {
    constexpr int SPREAD = !K_MAJOR && sizeof(T) == 4 && !PAIRED ? 2 : 1;
    const u32 swizzle = PITCH >= 8 ? line * SPREAD % 8 : line * PITCH / 8 * SPREAD % PITCH;
    const u32 panel = PITCH > 8 ? position / (8 * CHUNK) : 0,
        chunk = (PITCH > 8 ? position / CHUNK % 8 : position / CHUNK) ^ swizzle;
    return first_line * PANEL_CHUNKS * 16 + (panel * PANEL_BYTES + (line * PANEL_CHUNKS + chunk) * 16 + position % CHUNK * sizeof(T));
  }

  template <int THREADS> static constexpr int ITERATIONS = (LINES * (LENGTH / WIDTH) + THREADS - 1) / THREADS;
  // Unrolling keeps each vector's address in registers. Narrow vectors would need too many.
  template <int THREADS> static constexpr bool UNROLLED = ITERATIONS<THREADS> <= 8;

  // Calls visit(iteration, shared offset, m or n, k) for each vector that this thread copies.
  template <int THREADS, class Visit> static DEVICE void for_each_vector(u32 tile, Visit visit) {
    constexpr int PER_LINE = LENGTH / WIDTH;
    constexpr bool WHOLE_LINES = THREADS % (8 * PER_LINE) == 0;
#pragma unroll(UNROLLED<THREADS> ? ITERATIONS<THREADS> : 8)
    for (u32 iteration = 0; iteration < ITERATIONS<THREADS>; ++iteration) {
      const u32 vector = threadIdx.x + (WHOLE_LINES ? 0 : iteration * THREADS);
      const u32 first_line = WHOLE_LINES ? iteration * (THREADS / PER_LINE) : 0;
      const u32 line = vector / PER_LINE, position = vector % PER_LINE * WIDTH;
      if (LINES * PER_LINE % THREADS == 0 || first_line + line < LINES) {
        // A signed sum, whose constant part the compiler may move into an address.
        const Index tile_line = Index(first_line) + Index(line);
        const u32 to = tile + offset(first_line, line, position);
        if constexpr (K_MAJOR) visit(iteration, to, tile_line, position);
        else visit(iteration, to, position, tile_line);
      }
    }
  }

  // The address of (first_line + line, position), advanced by `lines` and `positions`. The swizzle repeats
  // every 8 lines and 8 chunks, so reads that far apart share one register. The last add is in PTX, since in
  // C++ it would become an `or`, which cannot be folded into an instruction's offset.
  static DEVICE u32 address(u32 tile, u32 first_line, u32 line, u32 position, u32 lines, u32 positions) {
    const u32 in_panel = positions % (8 * CHUNK);
    // In a K-major tile, a step only flips bits of the first step's address. The compiler does not see that.
    u32 result = K_MAJOR ? (shared_address(offset(first_line, line, position)) ^ in_panel * u32(sizeof(T))) + tile
                          : shared_address(tile + offset(first_line, line, position + in_panel));
    asm("add.u32 %0, %0, %1;" : "+r"(result) : "r"(u32(lines * PANEL_CHUNKS * 16 + positions / (8 * CHUNK) * PANEL_BYTES)));
    return result;
  }

  // Loads one MMA step of the 16 rows or columns from `first + ahead` on: one A fragment, or two B
  // fragments. `ahead` and `step` are compile-time constants.
  template <bool IS_A> static DEVICE void load_fragment(u32 (&to)[4], u32 tile, u32 first, u32 ahead, u32 step) {
    const u32 lane = lane_id();
    if constexpr (K_MAJOR || sizeof(T) == 2) {
      const u32 mn_half = IS_A ? lane / 8 % 2 : lane / 16, k_half = IS_A ? lane / 16 : lane / 8 % 2;
      if constexpr (K_MAJOR) {
        const u32 from = address(tile, first, mn_half * 8 + lane % 8, k_half * CHUNK, ahead, step * STEP);
        asm volatile("ldmatrix.sync.aligned.m8n8.x4.shared.b16 {%0, %1, %2, %3}, [%4];"
                     : "=r"(to[0]), "=r"(to[1]), "=r"(to[2]), "=r"(to[3]) : "r"(from));
      } else {
        const u32 from = address(tile, 0, k_half * 8 + lane % 8, first + mn_half * 8, step * STEP, ahead);
        asm volatile("ldmatrix.sync.aligned.m8n8.x4.trans.shared.b16 {%0, %1, %2, %3}, [%4];"
                     : "=r"(to[0]), "=r"(to[1]), "=r"(to[2]), "=r"(to[3]) : "r"(from));
      }
    } else {
#pragma unroll
      for (u32 i = 0; i < 4; ++i) {
        const u32 mn_half = IS_A ? i % 2 : i / 2, k_half = IS_A ? i / 2 : i % 2;
        const u32 k = PAIRED ? lane % 4 * 2 + k_half : lane % 4, k_offset = step * STEP + (PAIRED ? 0 : k_half * 4);
        const u32 from = address(tile, 0, k, first + lane / 4, k_offset, ahead + mn_half * 8);
        asm volatile("ld.shared.b32 %0, [%1];" : "=r"(to[i]) : "r"(from));
      }
    }
  }

  static DEVICE void round_fragment(u32 (&fragment)[4]) {
    if constexpr (sizeof(T) == 4 && !ROUNDED)
#pragma unroll
      for (int i = 0; i < 4; ++i) fragment[i] = round_to_tf32(fragment[i]);
  }

  // 16 bytes along K of row or column `first + position`, for SIMT.
  static DEVICE Pack<T, CHUNK> load_k_chunk(u32 tile, u32 first, u32 position, u32 k_start) {
    if constexpr (K_MAJOR) return shared_at<Pack<T, CHUNK>>(tile + offset(first, position, k_start));
    Pack<T, CHUNK> values;
#pragma unroll
    for (int i = 0; i < CHUNK; ++i) values[i] = shared_at<T>(tile + offset(0, k_start + i, first + position));
    return values;
  }
};
