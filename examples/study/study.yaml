# Tunes the tile and the unrolling of the transpose in kernel.c:
#
#   tilewright study run examples/study/study.yaml --seconds 30
name: transpose
parameters:
  TILE: [4, 8, 16, 32, 64, 128, 256]
  UNROLL: [1, 2, 4, 8]
  LEVEL: [-O1, -O2, -O3]
constraints: ["TILE >= 2 * UNROLL"]
build: [gcc, "{LEVEL}", "-DTILE={TILE}", "-DUNROLL={UNROLL}", kernel.c, -o, "{folder}/kernel"]
run: ["{folder}/kernel"]
metric: 'seconds: ([0-9.e-]+)'
check: '^wrong: 0$'
