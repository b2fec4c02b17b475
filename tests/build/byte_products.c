// Appended to the microkernels. Compares the 8-bit one with plain loops, and prints how many sums differ.

#include <stdio.h>
#include <stdlib.h>

int main(void) {
  enum { MOST_K = 21, LDA = MOST_K + 2, LDC = NR + 4 };
  static u8 a[MR][LDA * 4] __attribute__((aligned(4)));
  static i8 b[MOST_K][NR][4] __attribute__((aligned(4)));
  int wrong = 0;
  for (int trial = 0; trial < 4; ++trial)
    for (int m = 1; m <= MR; ++m)
      for (int k = 0; k <= MOST_K; ++k) {
        const int accumulate = trial % 2, is_extreme = trial / 2;
        for (size_t i = 0; i < sizeof a; ++i) ((u8*)a)[i] = is_extreme ? 255 : rand();
        for (size_t i = 0; i < sizeof b; ++i) ((i8*)b)[i] = is_extreme ? 127 + rand() % 2 : rand();
        i32 c[MR][LDC], expected[MR][LDC];
        for (int row = 0; row < MR; ++row)
          for (int column = 0; column < LDC; ++column) {
            const int is_inside = row < m && column < NR;
            c[row][column] = rand() % 999;
            expected[row][column] = is_inside && !accumulate ? 0 : c[row][column];
            for (int i = 0; i < 4 * k && is_inside; ++i) expected[row][column] += a[row][i] * b[i / 4][column][i % 4];
          }
        table.gemm[GEMM_U8S8][m](&(MicrokernelArgs){a, b, c, k, LDA, LDC, accumulate, (const char*)b});
        for (int i = 0; i < MR * LDC; ++i) wrong += ((i32*)c)[i] != ((i32*)expected)[i];
      }
  printf("%d wrong\n", wrong);
}
