// Attention in bf16 for head size 128, to a picture's keys and then to a prompt's, whose logits get a bias.
//
// A block has one producer warp and two consumer warpgroups, as in `attention.cu`. The two blocks of a cluster take
// queries that read the same head of keys, and share each load. Under sustained load it is the card's power that limits
// it, so it saves work: a row's max is sought only in the first tile, and where the weights come out too large.
//
// `masked_attention.py` sets the constants in capitals that these files do not define.

#include "ring.cuh"

struct Problem {
  const Element* queries;
  Element* out;       // [batch, tokens, heads, HEAD]
  const float* bias;  // [batch, biased_tiles * TILE_KEYS], for the last tiles.
  float rate;         // From a logit to a power of two.
  float bias_factor;  // From a bias to a logit.
  int query_stride;
  int batch;
  int kv_heads;
  int group_size;  // Heads of queries for each of keys.
  int tokens;
  int image_tiles;
  int tiles;
  int biased_tiles;
};

struct Maps {
  TensorMap keys;
  TensorMap values;
};

// One strip of one head's queries. One that only fills up a cluster begins past the last token.
struct Job {
  int sample;
  int kv_head;
  int head;
  int first_token;

  static INLINE int strips(const Problem& problem) {
    return (problem.tokens + STRIP_QUERIES - 1) / STRIP_QUERIES;
  }

  static INLINE int for_kv_head(const Problem& problem) {
    return (strips(problem) * problem.group_size + CLUSTER_BLOCKS - 1) / CLUSTER_BLOCKS * CLUSTER_BLOCKS;
  }

  static INLINE int count(const Problem& problem) {
    return for_kv_head(problem) * problem.kv_heads * problem.batch;
  }

  INLINE Job(const Problem& problem, int index) {
    const int within = index % for_kv_head(problem);
    sample = index / for_kv_head(problem) / problem.kv_heads;
    kv_head = index / for_kv_head(problem) % problem.kv_heads;
    head = kv_head * problem.group_size + within % problem.group_size;
    first_token = within / problem.group_size * STRIP_QUERIES;
  }

  // That of a consumer lane's first or second row.
  INLINE int token(int row) const {
    return first_token + 16 * (threadIdx.x / 32 - 4) + threadIdx.x % 32 / 4 + 8 * row;
  }
};

constexpr int SCORES = TILE_KEYS / 2;

// The running softmax of Dao's FlashAttention, over a lane's two rows. bf16 has the range for a max that lags far.
struct Softmax {
  static constexpr float LARGEST_SUM = 1e9;

  const float rate;
  float row_max[2] = {NEGATIVE_INFINITY, NEGATIVE_INFINITY};
  float total[2] = {0, 0};  // Of this lane's columns, in the tiles before.
  float sum[2];             // And in this tile.

  INLINE void weigh(Pair (&weights)[SCORES / 2], const float (&scores)[SCORES]) {
#pragma unroll
    for (int i = 0; i < SCORES; i += 2) {
      const float first = exp2_approximate(fmaf(scores[i], rate, -row_max[row_of(i)]));
      const float second = exp2_approximate(fmaf(scores[i + 1], rate, -row_max[row_of(i)]));
      weights[i / 2] = pack(first, second);
      sum[row_of(i)] = i < 4 ? first + second : sum[row_of(i)] + (first + second);
    }
  }

  INLINE void raise_peak(const float (&scores)[SCORES], float (&output)[HEAD / 2]) {
    float decay[2];
#pragma unroll
    for (int row = 0; row < 2; row++) {
      float top = NEGATIVE_INFINITY;
#pragma unroll
      for (int i = 2 * row; i < SCORES; i += 4) {
        top = fmaxf(top, fmaxf(scores[i], scores[i + 1]));
      }
      top = fmaxf(top, __shfl_xor_sync(ALL_LANES, top, 1));
      top = fmaxf(top, __shfl_xor_sync(ALL_LANES, top, 2));
      top = fmaxf(top * rate, row_max[row]);
      decay[row] = exp2_approximate(row_max[row] - top);
      row_max[row] = top;
      total[row] *= decay[row];
    }
#pragma unroll
    for (int i = 0; i < HEAD / 2; i++) {
      output[i] *= decay[row_of(i)];
    }
  }

  INLINE void add_tile(Pair (&weights)[SCORES / 2], const float (&scores)[SCORES], float (&output)[HEAD / 2],
                       bool is_first) {
    if (!is_first) {
      weigh(weights, scores);
    }
    if (is_first || __any_sync(ALL_LANES, fmaxf(sum[0], sum[1]) > LARGEST_SUM)) {
      raise_peak(scores, output);
      weigh(weights, scores);
    }
    total[0] += sum[0];
    total[1] += sum[1];
  }
};

// As a matmul's left operand. Rows past the last token are zeros, which cost the least power.
INLINE void load_queries(const Problem& problem, const Job& job, Pair (&queries)[HEAD / 4]) {
#pragma unroll
  for (int row = 0; row < 2; row++) {
    const uint64 start = (uint64)(job.sample * problem.tokens + job.token(row)) * problem.query_stride;
    const Pair* pairs = (const Pair*)(problem.queries + start + job.head * HEAD) + threadIdx.x % 4;
#pragma unroll
    for (int group = 0; group < HEAD / 8; group++) {
      queries[2 * group + row] = job.token(row) < problem.tokens ? pairs[4 * group] : 0;
    }
  }
}

// `remaining` counts the tiles from this one on.
INLINE void add_bias(const Problem& problem, int sample, int remaining, float (&scores)[SCORES]) {
  if (remaining <= problem.biased_tiles) {
    const float* tile = problem.bias + ((sample + 1) * problem.biased_tiles - remaining) * TILE_KEYS;
#pragma unroll
    for (int i = 0; i < SCORES; i += 2) {
      const float2 bias = __ldg((const float2*)tile + i / 4 * 4 + threadIdx.x % 4);
      scores[i] = fmaf(bias.x, problem.bias_factor, scores[i]);
      scores[i + 1] = fmaf(bias.y, problem.bias_factor, scores[i + 1]);
    }
  }
}

// Neighbouring lanes trade pairs, so that each store fills whole sectors.
INLINE void store(const Problem& problem, const Job& job, const float (&output)[HEAD / 2], const Softmax& softmax) {
  const bool is_odd = threadIdx.x % 2;
#pragma unroll
  for (int row = 0; row < 2; row++) {
    const float factor = reciprocal_approximate(sum_over_lanes<4>(softmax.total[row]));
    const uint64 head = (uint64)(job.sample * problem.tokens + job.token(row)) * problem.kv_heads * problem.group_size;
    uint2* fours = (uint2*)(problem.out + (head + job.head) * HEAD) + 2 * is_odd + threadIdx.x % 4 / 2;
#pragma unroll
    for (int i = 2 * row; i < HEAD / 2; i += 8) {
      const Pair left = pack(output[i] * factor, output[i + 1] * factor);
      const Pair right = pack(output[i + 4] * factor, output[i + 5] * factor);
      const Pair traded = __shfl_xor_sync(ALL_LANES, is_odd ? left : right, 1);
      if (job.token(row) < problem.tokens) {
        fours[i / 8 * 4] = is_odd ? uint2{traded, right} : uint2{left, traded};
      }
    }
  }
}

// One warpgroup's softmax runs while the tensor cores do the other's matmuls.
INLINE void consume(const Problem& problem, const Ring& keys, const Ring& values) {
  uint32 n = 0;
  for (int index = blockIdx.x; index < Job::count(problem); index += gridDim.x) {
    const Job job(problem, index);
    Pair queries[HEAD / 4];
    Pair weights[TILE_KEYS / 4];
    float scores[SCORES] = {};
    float output[HEAD / 2] = {};
    Softmax softmax = {problem.rate};

    load_queries(problem, job, queries);
    start_scores(scores, queries, keys.arrived(n));
    wgmma_wait<0>();
    pin(scores);
    keys.release(n);
    add_bias(problem, job.sample, problem.tiles, scores);
    softmax.add_tile(weights, scores, output, true);

#pragma unroll 1
    for (int remaining = problem.tiles - 1; remaining > 0; remaining--) {
      start_scores(scores, queries, keys.arrived(n + 1));
      start_mixing(output, weights, values.arrived(n));
      wgmma_wait<1>();
      pin(scores);
      keys.release(n + 1);
      wgmma_wait<0>();
      pin(output);
      pin(weights);
      values.release(n);
      add_bias(problem, job.sample, remaining, scores);
      softmax.add_tile(weights, scores, output, false);
      n++;
    }

    start_mixing(output, weights, values.arrived(n));
    wgmma_wait<0>();
    pin(output);
    pin(weights);
    values.release(n);
    n++;
    store(problem, job, output, softmax);
  }
}

INLINE void load_tiles(const Problem& problem, const Maps& picture, const Maps& prompt, const Ring& keys,
                       const Ring& values) {
  uint32 n = 0;
  for (int index = blockIdx.x; index < Job::count(problem); index += gridDim.x) {
    const Job job(problem, index);
#pragma unroll 1
    for (int tile = 0; tile < problem.tiles; tile++) {
      const bool is_prompts = tile >= problem.image_tiles;
      const Maps& maps = is_prompts ? prompt : picture;
      const int key = (is_prompts ? tile - problem.image_tiles : tile) * TILE_KEYS;
      keys.fill(n, &maps.keys, job.sample, job.kv_head, key);
      values.fill(n, &maps.values, job.sample, job.kv_head, key);
      n++;
    }
  }
}

// The grid has whole clusters, and no more blocks than there are jobs.
extern "C" __global__ void __launch_bounds__(THREADS, 1) __cluster_dims__(CLUSTER_BLOCKS, 1, 1)
masked_attention(const __grid_constant__ Maps picture, const __grid_constant__ Maps prompt,
                 const __grid_constant__ Problem problem) {
  extern __shared__ __align__(16) char shared[];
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

  if (__shfl_sync(ALL_LANES, threadIdx.x / 128, 0) == 0) {
    asm volatile("setmaxnreg.dec.sync.aligned.u32 40;");
    if (threadIdx.x == 0) {
      load_tiles(problem, picture, prompt, keys, values);
    }
    __syncwarp();
  } else {
    asm volatile("setmaxnreg.inc.sync.aligned.u32 232;");
    consume(problem, keys, values);
  }
  sync_cluster();  // The other block may still write to this one's barriers.
}
