#!/bin/sh
# Exports a layer as C, and calls it from a program.
set -eu
cd "$(mktemp -d)"
tilewright lookup dense m=67 n=101 k=53 activation=relu --format c --prefix layer --output .

cat >main.c <<'END'
#include <stdio.h>
#include <stdlib.h>

#include "layer.h"

static float x[67 * 53], w[53 * 101], bias[101], y[67 * 101];

int main(void) {
  for (int n = 0; n < 53 * 101; n++) x[n % (67 * 53)] = w[n] = bias[n % 101] = 1;
  void *packed = malloc(LAYER_PACKED_BYTES), *scratch = malloc(LAYER_SCRATCH_BYTES);
  layer_pack(w, bias, packed, scratch);
  layer_run(x, w, bias, y, packed, scratch);
  printf("%.1f\n", y[0]);
}
END
cc -O2 -fopenmp main.c layer.c -lm -o main
./main
