// The ABI between the thread pool, the microkernels and the generated kernels.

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

// Words that are added to one vector of a panel's columns, each at its own k.
typedef struct {
  const i32 *words, *places;
  Index count;
} Excess;

typedef enum { SCALES_F32, SCALES_F16, SCALES_BF16 } ScaleType;

// One microkernel call: C[m x NR] = A[m x k] * B[k x NR], for m <= MR. Sizes count elements, and an element of
// an 8-bit operand is a 32-bit word that packs four k values. In GEMM_PAIRS it packs two.
typedef struct {
  const void* a;
  const void* b;         // a packed panel: NR elements for each k
  void* c;
  Index k, lda, ldc;
  int accumulate;        // C += A * B
  const char* prefetch;  // prefetched during the call, one cache line for every two k
  Index prefetch_step;
  // If there are segments, a row of A is k elements at each of these offsets, and B has k rows for each.
  const Index* segments;
  Index segment_count;
  // For GEMM_BLOCKS4 and GEMM_BLOCKS8, where k counts blocks: B's NR scales and zero points for each block.
  const void* scales;
  const f32* zeros;
  Index block_length, zeros_ld;
  ScaleType scale_type;
  f32* widened;  // for GEMM_F16 and GEMM_BF16: where to leave B as float32, or null
  const Excess* excess;  // for GEMM_U8S7: one for each vector of B, or null
} MicrokernelArgs;

// GEMM_U8S7 is GEMM_U8S8 where no pair of B's bytes sums to over 128 in magnitude, as with ONNX Runtime's reduce_range.
// In GEMM_BLOCKS4 and GEMM_BLOCKS8, B has unsigned codes of that many bits, and C is float32. A block of A has int8
// codes, and then its scale and the sum of its codes as floats.
// GEMM_F16 and GEMM_BF16 are GEMM_F32 with a B of those types. In GEMM_PAIRS both operands are bfloat16.
typedef enum {
  GEMM_F32, GEMM_F16, GEMM_BF16, GEMM_PAIRS, GEMM_F64, GEMM_I32, GEMM_I64, GEMM_U8S8, GEMM_U8S7, GEMM_BLOCKS4, GEMM_BLOCKS8,
  GEMM_TYPES
} GemmType;

// Compiled once for each micro-tile shape, and shared by all kernels. `gemm` is indexed by type and m.
typedef struct {
  void (*gemm[GEMM_TYPES][MR + 1])(const MicrokernelArgs*);
  // Transposes 32-bit elements whose rows are PACK_LD apart. Both extents are rounded up to whole vectors.
  void (*transpose)(const void* from, Index rows, Index length, void* to, Index to_ld);
  Index has_vnni;  // which a built library learns only when it runs
} Microkernels;

typedef struct {
  char* const* addresses;
  const Index* buffers;  // indices into `addresses`
  const Index* scalars;
  char* scratch;         // private to the thread
  const Microkernels* const* microkernels;
} Call;
#define MICROKERNELS call->microkernels[MICRO_TILE_ID]

typedef void Kernel(const Call*, Index task);

#define INLINE static inline __attribute__((always_inline))
#define UNROLLED _Pragma("GCC unroll 16")
