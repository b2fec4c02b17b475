// The innermost loops of products. A tile's sums stay in registers while it goes through the terms.

#define VECTORS (PANEL / LANES)
// So few rows wait for memory, and gain by asking for the panel this many elements early.
#define THIN_ROWS 3
#define STREAMED 512
#define EACH_SUM UNROLLED for (int row = 0; row < rows; ++row) UNROLLED for (int vector = 0; vector < VECTORS; ++vector)

#if LANES >= 8
#define PAIRWISE(instruction, a, b) ({ vi32 y; __asm__(instruction " %2, %1, %0" : "=v"(y) : "v"(a), "v"(b)); y; })
#endif

// Left to choose among the instruction's forms, GCC moves the sums from register to register.
INLINE vf32 add_floats(vf32 a, vf32 b, vf32 sum) {
#if LANES >= 8
  __asm__("vfmadd231ps %2, %1, %0" : "+v"(sum) : "v"(a), "v"(b));
  return sum;
#else
  return multiply_add(a, b, sum);
#endif
}

// Adds to each sum the four products of unsigned bytes in `a` and signed ones in `b`.
INLINE vi32 add_bytes(vi32 a, vi32 b, vi32 sum, int has_seven_bits) {
#if LANES == 16 && defined(__AVX512VNNI__)
  __asm__("vpdpbusd %2, %1, %0" : "+v"(sum) : "v"(a), "v"(b));
  return sum;
#elif LANES == 8 && defined(__AVXVNNI__)
  __asm__("%{vex%} vpdpbusd %2, %1, %0" : "+x"(sum) : "x"(a), "x"(b));
  return sum;
#elif LANES >= 8
  typedef i16 Shorts __attribute__((vector_size(sizeof(vi32))));
  // The sum of two products saturates at 16 bits, which bytes from -64 to 64 cannot reach.
  if (has_seven_bits) sum += PAIRWISE("vpmaddwd", PAIRWISE("vpmaddubsw", a, b), splat_i32(0x10001));
  else sum += PAIRWISE("vpmaddwd", a & 0xff00ff, (Shorts)b << 8 >> 8) + PAIRWISE("vpmaddwd", a >> 8 & 0xff00ff, (Shorts)b >> 8);
  __asm__("" : "+v"(sum));  // or the compiler regroups the additions, and runs out of registers
  return sum;
#else
  UNROLLED for (int byte = 0; byte < 4; ++byte) sum += (a >> 8 * byte & 255) * (b << (24 - 8 * byte) >> 24);
  return sum;
#endif
}

#define TILE_PRODUCT(name, T, accumulated)                                                                    \
  INLINE void name##_term(v##T sums[][VECTORS], const T* left, Index pitch, const T* right, int rows) {       \
    v##T line[VECTORS];                                                                                       \
    UNROLLED for (int vector = 0; vector < VECTORS; ++vector) line[vector] = load_##T(right + vector * LANES, LANES); \
    if (rows <= THIN_ROWS)                                                                                    \
      UNROLLED for (int vector = 0; vector < VECTORS; ++vector) __builtin_prefetch(right + STREAMED + vector * LANES); \
    EACH_SUM {                                                                                                \
      const v##T a = splat_##T(left[row * pitch]), b = line[vector], sum = sums[row][vector];                 \
      sums[row][vector] = accumulated;                                                                        \
    }                                                                                                         \
  }                                                                                                           \
  INLINE void name(const Tile* tile, int rows) {                                                              \
    const T *left = tile->left, *right = tile->right, *const end = left + (tile->terms & -2);                 \
    const char* ahead = tile->ahead;                                                                          \
    const Index step = tile->ahead_step, left_pitch = tile->left_pitch, pitch = tile->sums_pitch;             \
    v##T sums[TILE_ROWS][VECTORS];                                                                            \
    EACH_SUM sums[row][vector] = (v##T){0};                                                                   \
    for (; left != end; left += 2, right += 2 * PANEL, ahead += step) {                                       \
      __builtin_prefetch(ahead, 0, 2);                                                                        \
      name##_term(sums, left, left_pitch, right, rows);                                                       \
      name##_term(sums, left + 1, left_pitch, right + PANEL, rows);                                           \
    }                                                                                                         \
    if (tile->terms & 1) name##_term(sums, left, left_pitch, right, rows);                                    \
    T* const to = tile->sums;                                                                                 \
    if (tile->adds) EACH_SUM sums[row][vector] += load_##T(to + row * pitch + vector * LANES, LANES);         \
    EACH_SUM store_##T(to + row * pitch + vector * LANES, sums[row][vector], LANES);                          \
  }
TILE_PRODUCT(floats, f32, add_floats(a, b, sum))
TILE_PRODUCT(bytes, i32, add_bytes(a, b, sum, 0))
TILE_PRODUCT(seven_bits, i32, add_bytes(a, b, sum, 1))

// Rare types take a row at a time, and leave the vectors to the compiler.
#define ROW_PRODUCT(name, T)                                                                                  \
  static __attribute__((noinline)) void name(const Tile* tile, int rows) {                                    \
    const T *left = tile->left, *right = tile->right;                                                         \
    for (int row = 0; row < rows; ++row) {                                                                    \
      T sums[PANEL] = {0}, *const to = (T*)tile->sums + row * tile->sums_pitch;                               \
      for (Index term = 0; term < tile->terms; ++term)                                                        \
        for (int i = 0; i < PANEL; ++i) sums[i] += left[row * tile->left_pitch + term] * right[term * PANEL + i]; \
      for (int i = 0; i < PANEL; ++i) to[i] = tile->adds ? to[i] + sums[i] : sums[i];                         \
    }                                                                                                         \
  }
ROW_PRODUCT(doubles, f64) ROW_PRODUCT(words, i32) ROW_PRODUCT(longs, i64)

#define ZIPPED(half, n) (half * LANES / 2 + n / 2 + n % 2 * LANES)
static void turn(const void* from, Index rows, Index length, void* to, Index to_pitch) {
  for (Index term = 0; term < length; term += LANES)
    for (Index first = 0; first < rows; first += LANES) {
      vf32 square[LANES], next[LANES];
      UNROLLED for (int i = 0; i < LANES; ++i) square[i] = load_f32((const f32*)from + (first + i) * PITCH + term, LANES);
      // Interleaving the upper half with the lower, once for each bit of a lane's number, transposes.
      UNROLLED for (int bit = 1; bit < LANES; bit *= 2) {
        UNROLLED for (int i = 0; i < LANES / 2; ++i) {
          next[2 * i] = SHUFFLED(square[i], square[i + LANES / 2], ALL_LANES(ZIPPED, 0));
          next[2 * i + 1] = SHUFFLED(square[i], square[i + LANES / 2], ALL_LANES(ZIPPED, 1));
        }
        UNROLLED for (int i = 0; i < LANES; ++i) square[i] = next[i];
      }
      UNROLLED for (int i = 0; i < LANES; ++i) store_f32((f32*)to + (term + i) * to_pitch + first, square[i], LANES);
    }
}

#define FOR_ROWS(name, rows) static void name##rows(const Tile* tile) { name(tile, rows); }
#define DEFINED(name) ALL_HEIGHTS(FOR_ROWS, name)
DEFINED(floats) DEFINED(doubles) DEFINED(words) DEFINED(longs) DEFINED(bytes) DEFINED(seven_bits)
#define ENTRY(name, rows) name##rows,
#define LISTED(name) {0, ALL_HEIGHTS(ENTRY, name)}
const Routines OWN_ROUTINES = {{LISTED(floats), LISTED(doubles), LISTED(words), LISTED(longs), LISTED(bytes), LISTED(seven_bits)}, turn};
