// A warpgroup's two matmuls with a tile of keys or values, which is named by its address in shared memory.
#pragma once

#include "ptx.cuh"

#define NEGATIVE_INFINITY __int_as_float(0xFF800000)

// A lane's sums go in fours: two neighbouring columns of its first row, then the same two of its second.
INLINE constexpr int row_of(int sum) {
  return sum / 2 % 2;
}

constexpr int CHUNK_BYTES = TILE_KEYS * CHUNK_CHANNELS * sizeof(Element);
constexpr int CHUNKS = PADDED_HEAD / CHUNK_CHANNELS;
constexpr int TILE_BYTES = CHUNKS * CHUNK_BYTES;
constexpr int BARRIER_BYTES = 8;

INLINE void start_scores(float (&scores)[TILE_KEYS / 2], Pair (&queries)[PADDED_HEAD / 4], uint32 keys) {
  const uint64 tile = matrix_descriptor(keys, 16);
  pin(scores);
  pin(queries);
  wgmma_fence();
#pragma unroll
  for (int i = 0; i < PADDED_HEAD / 16; i++) {
    const int offset = 16 * i / CHUNK_CHANNELS * CHUNK_BYTES + 16 * i % CHUNK_CHANNELS * sizeof(Element);
    wgmma_128_columns<false>(scores, queries + 4 * i, tile + (offset >> 4), i > 0);
  }
  wgmma_commit();
}

INLINE void start_mixing(float (&output)[HEAD / 2], Pair (&weights)[TILE_KEYS / 4], uint32 values) {
  const uint64 tile = matrix_descriptor(values, CHUNK_BYTES);
  pin(output);
  pin(weights);
  wgmma_fence();
#pragma unroll
  for (int i = 0; i < TILE_KEYS / 16; i++) {
    const int offset = i * 16 * CHUNK_CHANNELS * sizeof(Element);
#if HEAD == 88
    wgmma_88_columns(output, weights + 4 * i, tile + (offset >> 4));
#else
    wgmma_128_columns<true>(output, weights + 4 * i, tile + (offset >> 4), true);
#endif
  }
  wgmma_commit();
}

// `remaining` counts the keys from this tile's first on.
INLINE void mask_missing_keys(float (&scores)[TILE_KEYS / 2], int remaining) {
  if (remaining < TILE_KEYS) {
    const int limit = remaining - (int)(threadIdx.x % 4 * 2);
#pragma unroll
    for (int i = 0; i < TILE_KEYS / 2; i++) {
      if (i / 4 * 8 + i % 2 >= limit) {
        scores[i] = NEGATIVE_INFINITY;
      }
    }
  }
}
