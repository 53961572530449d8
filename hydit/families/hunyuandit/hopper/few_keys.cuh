// Attention to so few keys that a head's stay in shared memory, as the text's do.
//
// A strip's work is then too short for spare warps to prepare the next one's queries meanwhile. So each warp normalises
// its own, and a block has as many warpgroups as the registers allow, which fill each other's waits.
#pragma once

#include "output.cuh"
#include "matmuls.cuh"
#include "queries.cuh"

constexpr int BLOCK_QUERIES = THREADS / 32 * WARP_QUERIES;
constexpr int WARPGROUP_QUERIES = 4 * WARP_QUERIES;
constexpr int OWN_PASSES = WARP_QUERIES / PASS_ROWS;
constexpr int STAGGER_NANOSECONDS = 1200;  // Warpgroups that start together go on to want the same unit together.
constexpr int BOX_KEYS = TILE_KEYS / CLUSTER_BLOCKS;  // The tensor maps are those of the other kernel.

INLINE void load_head(const TensorMap* map, uint32 tiles, uint32 barrier, int keys) {
  const int count = (keys + TILE_KEYS - 1) / TILE_KEYS;
  expect_bytes(barrier, count * TILE_BYTES);
  for (int key = 0; key < count * TILE_KEYS; key += BOX_KEYS) {
    const uint32 box = tiles + key / TILE_KEYS * TILE_BYTES + key % TILE_KEYS * (CHUNK_BYTES / TILE_KEYS);
#pragma unroll
    for (int chunk = 0; chunk < CHUNKS; chunk++) {
      const int4 corner = {chunk * CHUNK_CHANNELS, (int)blockIdx.y, key, (int)blockIdx.z};
      copy_box(map, box + chunk * CHUNK_BYTES, barrier, corner);
    }
  }
}

// Two lanes ask for the two ends of each of a warp's rows.
INLINE void prefetch_queries(const Problem& problem, const Job& job, int first_token) {
  const int token = min(first_token + (int)threadIdx.x % WARP_QUERIES, problem.tokens - 1);
  const Element* row = problem.queries + (uint64)(job.sample * problem.tokens + token) * problem.query_stride;
  asm volatile("prefetch.global.L2 [%0];" ::"l"(row + job.head * HEAD + threadIdx.x % 32 / WARP_QUERIES * (HEAD - 1)));
}

// The grid is [any number of blocks that share a head's queries, heads, batch].
extern "C" __global__ void __launch_bounds__(THREADS, 1)
attention_to_few_keys(const __grid_constant__ TensorMap key_map, const __grid_constant__ TensorMap value_map,
                      const __grid_constant__ Problem problem, const __grid_constant__ HeadNorm query_norm) {
  extern __shared__ __align__(16) char shared[];
  Element* const rows = (Element*)shared;
  const uint32 start = __cvta_generic_to_shared(shared);
  const uint32 keys = (start + BLOCK_QUERIES * HEAD * sizeof(Element) + 1023) / 1024 * 1024;
  const uint32 values = keys + RESIDENT_TILES * TILE_BYTES;
  const uint32 loaded = values + RESIDENT_TILES * TILE_BYTES;
  if (threadIdx.x == 0) {
    init_barrier(loaded, 2);
    publish_barriers();
    load_head(&key_map, keys, loaded, problem.keys);
    load_head(&value_map, values, loaded, problem.keys);
  }
  __syncthreads();

  const int warp = __shfl_sync(ALL_LANES, threadIdx.x / 32, 0);
  const int warpgroup = warp / 4;
  __nanosleep(warpgroup * STAGGER_NANOSECONDS);
  // The warpgroups take a head's queries in turn, so that those left over are spread across the blocks.
#pragma unroll 1
  for (int first = (warpgroup * gridDim.x + blockIdx.x) * WARPGROUP_QUERIES; first < problem.tokens;
       first += gridDim.x * BLOCK_QUERIES) {
    const Job job(blockIdx.z, blockIdx.y, first - warpgroup * WARPGROUP_QUERIES);
    Pair queries[PADDED_HEAD / 4];
    float output[HEAD / 2] = {};
    Softmax softmax;

    const QueryNormalizer normalizer = {problem, query_norm, job};
    normalizer.run<OWN_PASSES>(rows, warp * OWN_PASSES);
    prefetch_queries(problem, job, job.first_token + gridDim.x * BLOCK_QUERIES + warp * WARP_QUERIES);
    __syncwarp();
    read_queries(rows, warp, queries);
    __syncwarp();
    wait_barrier(loaded, 0);

#pragma unroll 1
    for (int tile = 0; tile * TILE_KEYS < problem.keys; tile++) {
      float scores[TILE_KEYS / 2] = {};
      Pair weights[TILE_KEYS / 4];
      start_scores(scores, queries, keys + tile * TILE_BYTES);
      wgmma_wait<0>();
      pin(scores);
      mask_missing_keys(scores, problem.keys - tile * TILE_KEYS);
      if (tile == 0) {
        softmax.move_peak(scores, queries + HEAD / 4, NEGATIVE_INFINITY);
      } else if (softmax.would_overflow(scores)) {
        softmax.move_peak(scores, queries + HEAD / 4, 0);
        softmax.rescale(output);
      }
      softmax.weigh(weights, scores);
      softmax.accept();
      start_mixing(output, weights, values + tile * TILE_BYTES);
      wgmma_wait<0>();
      pin(output);
      pin(weights);
    }
    finish(problem, job, output, softmax);
    store_through(rows + warp * WARP_QUERIES * HEAD, problem, job, warp, output);
  }
}
