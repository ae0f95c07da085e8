// Transposes a matrix tile by tile, and prints the fastest of a few runs and its count of errors.
#include <stdio.h>
#include <time.h>

enum { SIDE = 1024, RUNS = 5, COPIES = UNROLL };
static float from[SIDE][SIDE], to[SIDE][SIDE];

static void transpose(void) {
  for (int top = 0; top < SIDE; top += TILE)
    for (int left = 0; left < SIDE; left += TILE)
      for (int i = top; i < top + TILE; i++)
#pragma GCC unroll COPIES
        for (int j = left; j < left + TILE; j++) to[i][j] = from[j][i];
}

static double now(void) {
  struct timespec moment;
  clock_gettime(CLOCK_MONOTONIC, &moment);
  return moment.tv_sec + 1e-9 * moment.tv_nsec;
}

int main(void) {
  for (int i = 0; i < SIDE; i++)
    for (int j = 0; j < SIDE; j++) from[i][j] = i * SIDE + j;
  double fastest = 1e9;
  for (int run = 0; run < RUNS; run++) {
    double start = now();
    transpose();
    double taken = now() - start;
    if (taken < fastest) fastest = taken;
  }
  int wrong = 0;
  for (int i = 0; i < SIDE; i++)
    for (int j = 0; j < SIDE; j++) wrong += to[i][j] != j * SIDE + i;
  printf("seconds: %g\nwrong: %d\n", fastest, wrong);
  return 0;
}
