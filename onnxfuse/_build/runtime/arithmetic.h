// The arithmetic of compiled size expressions. Division rounds down, as in Python.

#include <math.h>
#include <string.h>

static inline Index add(Index a, Index b, int* fault) { return *fault |= __builtin_add_overflow(a, b, &a), a; }
static inline Index subtract(Index a, Index b, int* fault) { return *fault |= __builtin_sub_overflow(a, b, &a), a; }
static inline Index multiply(Index a, Index b, int* fault) { return *fault |= __builtin_mul_overflow(a, b, &a), a; }

static inline Index divide(Index a, Index b, int* fault) {
  if (b == 0 || (b == -1 && a == INT64_MIN)) return *fault = 1, 0;
  return a / b - (a % b != 0 && (a < 0) != (b < 0));
}

static inline Index modulo(Index a, Index b, int* fault) { return subtract(a, multiply(divide(a, b, fault), b, fault), fault); }
static inline Index least(Index a, Index b) { return a < b ? a : b; }
static inline Index most(Index a, Index b) { return a > b ? a : b; }

static inline Index gcd(Index a, Index b) {
  uint64_t x = a < 0 ? -(uint64_t)a : (uint64_t)a, y = b < 0 ? -(uint64_t)b : (uint64_t)b;
  for (uint64_t rest; y; x = y, y = rest) rest = x % y;
  return x;
}

// A typed value is held as its bit pattern.
#define BIT_CASTS(T, Bits)                                                         \
  static inline T as_##T(Index bits) { T x; return memcpy(&x, &bits, sizeof x), x; } \
  static inline Index bits_of_##T(T x) { Bits bits; return memcpy(&bits, &x, sizeof x), bits; }
typedef _Bool bool_t;
BIT_CASTS(float, uint32_t) BIT_CASTS(double, uint64_t) BIT_CASTS(bool_t, uint8_t)
BIT_CASTS(int8_t, uint8_t) BIT_CASTS(int16_t, uint16_t) BIT_CASTS(int32_t, uint32_t) BIT_CASTS(int64_t, uint64_t)
BIT_CASTS(uint8_t, uint8_t) BIT_CASTS(uint16_t, uint16_t) BIT_CASTS(uint32_t, uint32_t) BIT_CASTS(uint64_t, uint64_t)

// C leaves these cases undefined, so they are faults.
static inline Index truncate_real(double x, double low, double high, int* fault) {
  return x > low - 1 && x < high + 1 ? (Index)x : (*fault = 1, 0);
}
static inline Index divisor(Index a, Index b, int* fault) { return b == 0 || (b == -1 && a == INT64_MIN) ? *fault = 1 : b; }
