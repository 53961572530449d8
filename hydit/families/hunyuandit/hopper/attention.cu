// Attention for head size 88, with the query's norm and rotation before it and the next layer's rounding after it.
//
// A block has one producer warp, which loads keys and values by TMA, three that prepare queries, and two consumer
// warpgroups, which hold 64 queries each in registers. The two blocks of a cluster take neighbouring strips of one
// head's queries, and share each load. Clusters of four, tiles of 176 keys, and warpgroups that take turns are all
// slower. So is mixing the values in FP8, once they have been transposed for it.
//
// The text's few keys go to the kernel of `few_keys.cuh` instead.
//
// `attention.py` sets the constants in capitals that these files do not define, since it launches with them too.

#include "few_keys.cuh"
#include "head_norm.cuh"
#include "job.cuh"
#include "keys.cuh"
#include "output.cuh"
#include "matmuls.cuh"
#include "ptx.cuh"
#include "queries.cuh"
#include "ring.cuh"
#include "softmax.cuh"

// One warpgroup's softmax runs while the tensor cores do the other's matmuls.
INLINE void consume(const Problem& problem, const QueryStrip& strip, const Ring& keys, const Ring& values) {
  const int warp = threadIdx.x / 32 - 4;
  uint32 n = 0;
  uint32 jobs_done = 0;
  for (int index = blockIdx.x; index < Job::count(problem); index += gridDim.x) {
    Pair queries[PADDED_HEAD / 4];
    Pair* const padding = queries + HEAD / 4;
    Pair weights[TILE_KEYS / 4];
    float scores[TILE_KEYS / 2] = {};
    float output[HEAD / 2] = {};
    Softmax softmax;

    strip.take(jobs_done++, warp, queries);
    start_scores(scores, queries, keys.arrived(n));
    wgmma_wait<0>();
    pin(scores);
    keys.release(n);
    mask_missing_keys(scores, problem.keys);
    softmax.move_peak(scores, padding, NEGATIVE_INFINITY);
    softmax.weigh(weights, scores);
    softmax.accept();

#pragma unroll 1
    for (int remaining = problem.keys - TILE_KEYS; remaining > 0; remaining -= TILE_KEYS) {
      start_scores(scores, queries, keys.arrived(n + 1));
      start_mixing(output, weights, values.arrived(n));
      wgmma_wait<1>();
      pin(scores);
      keys.release(n + 1);
      mask_missing_keys(scores, remaining);
      wgmma_wait<0>();
      pin(output);
      pin(weights);
      values.release(n);
      softmax.weigh(weights, scores);
      if (softmax.may_have_overflowed()) {
        softmax.move_peak(scores, padding, 0);
        softmax.rescale(output);
        softmax.weigh(weights, scores);
      }
      softmax.accept();
      n++;
    }

    start_mixing(output, weights, values.arrived(n));
    const Job job(problem, index);
    wgmma_wait<0>();
    pin(output);
    pin(weights);
    values.release(n);
    n++;
    finish(problem, job, output, softmax);
    store(problem, job, warp, output);
  }
}

INLINE void load_tiles(const Problem& problem, const TensorMap* key_map, const TensorMap* value_map,
                       const Ring& keys, const Ring& values) {
  uint32 n = 0;
  for (int index = blockIdx.x; index < Job::count(problem); index += gridDim.x) {
    const Job job(problem, index);
#pragma unroll 1
    for (int key = 0; key < problem.keys; key += TILE_KEYS) {
      keys.fill(n, key_map, job.sample, job.head, key);
      values.fill(n, value_map, job.sample, job.head, key);
      n++;
    }
  }
}

INLINE void prepare_queries(const Problem& problem, const HeadNorm& norm, const QueryStrip& strip) {
  uint32 n = 0;
  for (int index = blockIdx.x; index < Job::count(problem); index += gridDim.x) {
    strip.fill(n++, problem, norm, Job(problem, index));
  }
}

// The grid has whole clusters, and no more blocks than there are jobs.
extern "C" __global__ void __launch_bounds__(THREADS, 1) __cluster_dims__(CLUSTER_BLOCKS, 1, 1)
attention(const __grid_constant__ TensorMap key_map, const __grid_constant__ TensorMap value_map,
          const __grid_constant__ Problem problem, const __grid_constant__ HeadNorm query_norm) {
  extern __shared__ __align__(16) char shared[];
  const uint32 start = __cvta_generic_to_shared(shared);
  const uint32 tiles = (start + STRIP_BYTES + 1023) / 1024 * 1024;
  const uint32 barriers = tiles + 2 * STAGES * TILE_BYTES;
  const uint32 strip_barriers = barriers + 4 * STAGES * BARRIER_BYTES;
  const Ring keys = {tiles, barriers};
  const Ring values = {tiles + STAGES * TILE_BYTES, barriers + 2 * STAGES * BARRIER_BYTES};
  const QueryStrip strip = {(Element*)shared, strip_barriers, strip_barriers + BARRIER_BYTES};
  if (threadIdx.x == 0) {
    keys.init();
    values.init();
    strip.init();
    publish_barriers();
  }
  sync_cluster();

  const int warp = __shfl_sync(ALL_LANES, threadIdx.x / 32, 0);
  if (warp <= QUERY_WARPS) {
    asm volatile("setmaxnreg.dec.sync.aligned.u32 120;");
    if (warp > 0) {
      prepare_queries(problem, query_norm, strip);
    } else if (threadIdx.x == 0) {
      load_tiles(problem, &key_map, &value_map, keys, values);
    }
    __syncwarp();
  } else {
    asm volatile("setmaxnreg.inc.sync.aligned.u32 192;");
    consume(problem, strip, keys, values);
  }
  sync_cluster();  // The other block may still write to this one's barriers.
}
