// Attention for head size 88, with the query's norm and rotation before it and the next layer's rounding after it.
//
// A block has one producer warp, which loads keys and values by TMA, and two consumer warpgroups, which hold 64
// queries each in registers. The two blocks of a cluster take neighbouring strips of one head's queries, and share
// each load. Clusters of four, tiles of 176 keys, and warpgroups that take turns are all slower.
//
// Macros: OUTPUT_FP8 or OUTPUT_INT8 is 1 for such an output. `attention.py` sets the constants in capitals below
// that this file does not define, since it launches with them too.

#include "head_norm.cuh"
#include "ptx.cuh"
#include "softmax.cuh"

constexpr int CHUNK_BYTES = TILE_KEYS * CHUNK_CHANNELS * sizeof(Element);
constexpr int CHUNKS = PADDED_HEAD / CHUNK_CHANNELS;
constexpr int TILE_BYTES = CHUNKS * CHUNK_BYTES;
constexpr int CONSUMER_WARPS = 8;
constexpr int BARRIER_BYTES = 8;

struct Problem {
  const Element* queries;
  void* out;                    // [batch, tokens, heads, HEAD]
  const Element* output_scale;  // One for each of a token's channels, or null.
  float output_factor;
  float rate;  // From a product to a power of two.
  int query_stride;
  int batch;
  int heads;
  int tokens;
  int keys;
};

// One strip of one head's queries.
struct Job {
  int sample;
  int head;
  int first_token;

  static INLINE int strips(const Problem& problem) {
    const int together = STRIP_QUERIES * CLUSTER_BLOCKS;
    return (problem.tokens + together - 1) / together * CLUSTER_BLOCKS;
  }

  static INLINE int count(const Problem& problem) {
    return strips(problem) * problem.heads * problem.batch;
  }

  INLINE Job(const Problem& problem, int index) {
    sample = index / strips(problem) / problem.heads;
    head = index / strips(problem) % problem.heads;
    first_token = index % strips(problem) * STRIP_QUERIES;
  }

  // Of a consumer lane's first or second row. It may lie past the last token.
  INLINE int token(int row) const {
    const int warp = threadIdx.x / 32 - 4;
    return first_token + 16 * warp + threadIdx.x % 32 / 4 + 8 * row;
  }
};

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
  INLINE void fill(uint32 n, const TensorMap* map, const Job& job, int first_key) const {
    const int rank = blockIdx.x % CLUSTER_BLOCKS;
    const int key = first_key + rank * (TILE_KEYS / CLUSTER_BLOCKS);
    wait_barrier(empty(n), n / STAGES % 2 ^ 1);
    expect_bytes(full(n), TILE_BYTES);
#pragma unroll
    for (int chunk = 0; chunk < CHUNKS; chunk++) {
      const uint32 destination = tile(n) + chunk * CHUNK_BYTES + rank * (CHUNK_BYTES / CLUSTER_BLOCKS);
      const int4 corner = {chunk * CHUNK_CHANNELS, job.head, key, job.sample};
      multicast_box(map, destination, full(n), corner, (1 << CLUSTER_BLOCKS) - 1);
    }
  }

  INLINE void wait(uint32 n) const { wait_barrier(full(n), n / STAGES % 2); }

  // Each warp tells every block.
  INLINE void release(uint32 n) const {
    if (threadIdx.x % 32 < CLUSTER_BLOCKS) {
      arrive(empty(n), threadIdx.x % 32);
    }
  }
};

// A lane's part of its two queries as they are in memory, with all that normalising them needs.
struct RawQueries {
  using Lanes = HeadLanes<4>;
  Lanes::Part rows[2];
  Lanes::Part weight;
  Lanes::Part bias;
  Angles<Lanes::COUNT> angles[2];

  INLINE void load(const Problem& problem, const HeadNorm& norm, const Job& job) {
#pragma unroll
    for (int row = 0; row < 2; row++) {
      const int token = min(job.token(row), problem.tokens - 1);
      const uint64 start = ((uint64)job.sample * problem.tokens + token) * problem.query_stride;
      rows[row] = Lanes::load(problem.queries + start + job.head * HEAD);
      angles[row] = Lanes::load_angles(norm, token);
    }
    weight = Lanes::load(norm.weight);
    bias = Lanes::load(norm.bias);
  }

  // As a product's left operand, in which pair `2 * group + row` has this lane's two of channels 8 * group and on.
  // The second half starts in the middle of group 5, so its pairs belong to the lane two away.
  INLINE void normalize_into(Pair (&queries)[PADDED_HEAD / 4]) const {
    const bool is_low = threadIdx.x % 4 < 2;
#pragma unroll
    for (int row = 0; row < 2; row++) {
      const Lanes::Part part = Lanes::normalize(rows[row], weight, bias, angles[row]);
      Pair received[Lanes::COUNT];
#pragma unroll
      for (int i = 0; i < Lanes::COUNT; i++) {
        received[i] = __shfl_xor_sync(ALL_LANES, part.second[i], 2);
      }
#pragma unroll
      for (int group = 0; group < 5; group++) {
        queries[2 * group + row] = part.first[group];
        queries[2 * (group + 6) + row] = is_low ? received[group] : received[group + 1];
      }
      queries[2 * 5 + row] = is_low ? part.first[5] : received[0];
      queries[2 * 11 + row] = 0;
    }
  }
};

INLINE void store_pair(const Problem& problem, uint64 row_start, int channel, float first, float second) {
  if ((OUTPUT_FP8 || OUTPUT_INT8) && problem.output_scale) {
    const float2 scale = unpack(*(const Pair*)(problem.output_scale + channel));
    first *= scale.x;
    second *= scale.y;
  }
  const uint64 at = (row_start + channel) / 2;
  if (OUTPUT_FP8) {
    ((uint16*)problem.out)[at] = pack_fp8(first, second);
  } else if (OUTPUT_INT8) {
    ((uint16*)problem.out)[at] = pack_int8(first, second);
  } else {
    ((Pair*)problem.out)[at] = pack(first, second);
  }
}

INLINE void store(const Problem& problem, const Job& job, const float (&output)[HEAD / 2], const Softmax& softmax) {
#pragma unroll
  for (int row = 0; row < 2; row++) {
    const float factor = problem.output_factor / sum_over_lanes<4>(softmax.total[row]);
    const uint64 row_start = ((uint64)job.sample * problem.tokens + job.token(row)) * problem.heads * HEAD;
    if (job.token(row) < problem.tokens) {
#pragma unroll
      for (int group = 0; group < HEAD / 8; group++) {
        const int channel = job.head * HEAD + 8 * group + threadIdx.x % 4 * 2;
        const int i = 4 * group + 2 * row;
        store_pair(problem, row_start, channel, output[i] * factor, output[i + 1] * factor);
      }
    }
  }
}

INLINE void start_scores(float (&scores)[TILE_KEYS / 2], Pair (&queries)[PADDED_HEAD / 4], const Ring& keys, uint32 n) {
  const uint64 tile = matrix_descriptor(keys.tile(n), 16);
  keys.wait(n);
  pin(scores);
  pin(queries);
  wgmma_fence();
#pragma unroll
  for (int i = 0; i < PADDED_HEAD / 16; i++) {
    const int offset = i / 2 * CHUNK_BYTES + i % 2 * 16 * sizeof(Element);
    wgmma_128_columns(scores, queries + 4 * i, tile + (offset >> 4), i > 0);
  }
  wgmma_commit();
}

INLINE void start_mixing(float (&output)[HEAD / 2], Pair (&weights)[TILE_KEYS / 4], const Ring& values, uint32 n) {
  const uint64 tile = matrix_descriptor(values.tile(n), CHUNK_BYTES);
  values.wait(n);
  pin(output);
  pin(weights);
  wgmma_fence();
#pragma unroll
  for (int i = 0; i < TILE_KEYS / 16; i++) {
    const int offset = i * 16 * CHUNK_CHANNELS * sizeof(Element);
    wgmma_88_columns(output, weights + 4 * i, tile + (offset >> 4));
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

INLINE void pack_weights(Pair (&weights)[TILE_KEYS / 4], const float (&scores)[TILE_KEYS / 2]) {
#pragma unroll
  for (int i = 0; i < TILE_KEYS / 4; i++) {
    weights[i] = pack(scores[2 * i], scores[2 * i + 1]);
  }
}

// A tile's softmax runs while the tensor cores mix the values of the tile before.
INLINE void consume(const Problem& problem, const HeadNorm& norm, const Ring& keys, const Ring& values) {
  const int jobs = Job::count(problem);
  uint32 n = 0;
  RawQueries raw;
  raw.load(problem, norm, Job(problem, blockIdx.x));
  for (int index = blockIdx.x; index < jobs; index += gridDim.x) {
    Pair queries[PADDED_HEAD / 4];
    Pair weights[TILE_KEYS / 4];
    float scores[TILE_KEYS / 2] = {};
    float output[HEAD / 2] = {};
    Softmax softmax;

    raw.normalize_into(queries);
    start_scores(scores, queries, keys, n);
    wgmma_wait<0>();
    pin(scores);
    keys.release(n);
    mask_missing_keys(scores, problem.keys);
    softmax.exponentiate(scores, problem.rate);
    pack_weights(weights, scores);

#pragma unroll 1
    for (int remaining = problem.keys - TILE_KEYS; remaining > 0; remaining -= TILE_KEYS) {
      start_scores(scores, queries, keys, n + 1);
      start_mixing(output, weights, values, n);
      wgmma_wait<1>();
      pin(scores);
      keys.release(n + 1);
      mask_missing_keys(scores, remaining);
      const bool moved = softmax.exponentiate(scores, problem.rate);
      pin(scores);
      wgmma_wait<0>();
      pin(output);
      pin(weights);
      values.release(n);
      pack_weights(weights, scores);
      if (moved) {
#pragma unroll
        for (int i = 0; i < HEAD / 2; i++) {
          output[i] *= softmax.decay[row_of(i)];
        }
      }
      n++;
    }

    start_mixing(output, weights, values, n);
    raw.load(problem, norm, Job(problem, min(index + (int)gridDim.x, jobs - 1)));
    wgmma_wait<0>();
    pin(output);
    pin(weights);
    values.release(n);
    n++;
    store(problem, Job(problem, index), output, softmax);
  }
}

// The grid has whole clusters, and no more blocks than there are jobs.
extern "C" __global__ void __launch_bounds__(THREADS, 1) __cluster_dims__(CLUSTER_BLOCKS, 1, 1)
attention(const __grid_constant__ TensorMap key_map, const __grid_constant__ TensorMap value_map,
          const __grid_constant__ Problem problem, const __grid_constant__ HeadNorm query_norm) {
  extern __shared__ char shared[];
  const uint32 tiles = ((uint32)__cvta_generic_to_shared(shared) + 1023) / 1024 * 1024;
  const uint32 barriers = tiles + 2 * STAGES * TILE_BYTES;
  const Ring keys = {tiles, barriers};
  const Ring values = {tiles + STAGES * TILE_BYTES, barriers + 2 * STAGES * BARRIER_BYTES};
  if (threadIdx.x == 0) {
    keys.init();
    values.init();
    publish_barriers();
  }
  sync_cluster();

  const int warpgroup = __shfl_sync(ALL_LANES, threadIdx.x / 128, 0);
  if (warpgroup == 0) {
    asm volatile("setmaxnreg.dec.sync.aligned.u32 40;");
    if (threadIdx.x == 0) {
      uint32 n = 0;
      for (int index = blockIdx.x; index < Job::count(problem); index += gridDim.x) {
        const Job job(problem, index);
#pragma unroll 1
        for (int key = 0; key < problem.keys; key += TILE_KEYS) {
          keys.fill(n, &key_map, job, key);
          values.fill(n, &value_map, job, key);
          n++;
        }
      }
    }
    __syncwarp();
  } else {
    asm volatile("setmaxnreg.inc.sync.aligned.u32 232;");
    consume(problem, query_norm, keys, values);
  }
  sync_cluster();  // The other block may still write to this one's barriers.
}
