// What the thread pool, the tile products and the generated kernels agree on.

typedef signed char i8;
typedef short i16;
typedef int i32;
typedef long long i64;
typedef unsigned char u8;
typedef unsigned short u16;
typedef unsigned int u32;
typedef unsigned long long u64;
typedef float f32;
typedef double f64;
typedef i64 Index;

// Up to TILE_ROWS rows times one panel of PANEL columns. An element is a number, or a word of four bytes.
typedef struct {
  const void* left;
  const void* right;  // for each term, a line of PANEL elements
  void* sums;
  Index terms, left_pitch, sums_pitch;
  int adds;           // to what `sums` holds
  const char* ahead;  // memory to fetch meanwhile, one cache line for every two terms
  Index ahead_step;
} Tile;

typedef enum { FLOATS, DOUBLES, WORDS, LONGS, BYTES, SEVEN_BITS, ARITHMETICS } Arithmetic;

// Compiled once for all kernels, for each shape of tile.
typedef struct {
  void (*multiply[ARITHMETICS][TILE_ROWS + 1])(const Tile*);
  // Rows of 32-bit elements, PITCH apart, become columns. Both counts are rounded up to whole vectors.
  void (*turn)(const void* from, Index rows, Index length, void* to, Index to_pitch);
} Routines;

typedef struct {
  char* const* addresses;
  const Index* buffers;  // the place of each in `addresses`
  const Index* numbers;
  char* scratch;         // this thread's own
  const Routines* const* all_routines;
} Call;
#define ROUTINES call->all_routines[TILE_NUMBER]

typedef void Kernel(const Call*, Index task);

#define INLINE static inline __attribute__((always_inline))
#define UNROLLED _Pragma("GCC unroll 16")
