// The tiles of keys or values on their way from a cluster's producers to its consumers.
#pragma once

#include "matmuls.cuh"

constexpr int CONSUMER_WARPS = 8;

// STAGES tiles in shared memory. `n` counts the tiles that have gone through it.
struct Ring {
  uint32 tiles;
  uint32 barriers;

  INLINE uint32 tile(uint32 n) const { return tiles + n % STAGES * TILE_BYTES; }
  INLINE uint32 full(uint32 n) const { return barriers + n % STAGES * BARRIER_BYTES; }
  INLINE uint32 empty(uint32 n) const { return full(n) + STAGES * BARRIER_BYTES; }

  INLINE void init() const {
    for (int n = 0; n < STAGES; n++) {
      init_barrier(full(n), 1);
      init_barrier(empty(n), CONSUMER_WARPS * CLUSTER_BLOCKS);
    }
  }

  // Each block loads its share of the tile's rows, into every block.
  INLINE void fill(uint32 n, const TensorMap* map, int sample, int head, int first_key) const {
    const int rank = blockIdx.x % CLUSTER_BLOCKS;
    const int key = first_key + rank * (TILE_KEYS / CLUSTER_BLOCKS);
    wait_barrier(empty(n), n / STAGES % 2 ^ 1);
    expect_bytes(full(n), TILE_BYTES);
#pragma unroll
    for (int chunk = 0; chunk < CHUNKS; chunk++) {
      const uint32 destination = tile(n) + chunk * CHUNK_BYTES + rank * (CHUNK_BYTES / CLUSTER_BLOCKS);
      const int4 corner = {chunk * CHUNK_CHANNELS, head, key, sample};
      multicast_box(map, destination, full(n), corner, (1 << CLUSTER_BLOCKS) - 1);
    }
  }

  INLINE uint32 arrived(uint32 n) const {
    wait_barrier(full(n), n / STAGES % 2);
    return tile(n);
  }

  INLINE void release(uint32 n) const { arrive_in_cluster(empty(n), CLUSTER_BLOCKS); }
};
