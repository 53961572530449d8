// A job's queries, which spare warps normalise into shared memory while the job before runs.
// With few keys a job is too short for that, and each consumer warp does the second half of its own rows.
#pragma once

#include "head_norm.cuh"
#include "job.cuh"

constexpr int QUERY_WARPS = 3;  // The producer's warpgroup, but for its first.
constexpr int CONSUMER_WARPS = 8;
constexpr int STRIP_BYTES = STRIP_QUERIES * HEAD * sizeof(Element);
constexpr int PASS_ROWS = 4;  // A warp normalises these at once.
constexpr int PASSES = STRIP_QUERIES / PASS_ROWS;
constexpr int FEW_KEYS = 4 * TILE_KEYS;

// The first half of the passes cover the first 8 of each consumer warp's 16 rows.
INLINE int row_in_pass(uint32 pass) {
  const int half = pass / (PASSES / 2);
  const int consumer = pass % (PASSES / 2) / 2;
  return 16 * consumer + 8 * half + pass % 2 * PASS_ROWS + threadIdx.x % 32 / 8;
}

struct QueryNormalizer {
  using Lanes = HeadLanes<32 / PASS_ROWS>;
  const Problem& problem;
  const HeadNorm& norm;
  const Job job;
  const Lanes::Part weight = Lanes::load(norm.weight);
  const Lanes::Part bias = Lanes::load(norm.bias);
  const HeadEpilogue<Lanes::COUNT> epilogue = Lanes::load_epilogue(problem.query_epilogue, job.head);

  // COUNT passes, whose loads are in flight together. Those from `end` on are not stored.
  template <int COUNT>
  INLINE void run(Element* rows, int first_pass, int end) const {
    Lanes::Part parts[COUNT];
    Angles<Lanes::COUNT> angles[COUNT];
#pragma unroll
    for (int i = 0; i < COUNT; i++) {
      const int token = min(job.first_token + row_in_pass(first_pass + i), problem.tokens - 1);
      const uint64 start = (uint64)(job.sample * problem.tokens + token) * problem.query_stride;
      parts[i] = Lanes::load(problem.queries + start + job.head * HEAD);
      angles[i] = Lanes::load_angles(norm, token);
    }
#pragma unroll
    for (int i = 0; i < COUNT; i++) {
      const auto rotated = Lanes::normalize(epilogue.apply(parts[i]), weight, bias, angles[i], problem.rate);
      if (first_pass + i < end) {
        Lanes::store(rows + row_in_pass(first_pass + i) * HEAD, rotated);
      }
    }
  }
};

// `n` counts the jobs that have gone through it.
struct QueryStrip {
  Element* rows;  // [STRIP_QUERIES, HEAD]
  uint32 full;
  uint32 empty;

  INLINE void init() const {
    init_barrier(full, 32 * QUERY_WARPS);
    init_barrier(empty, 32 * CONSUMER_WARPS);
  }

  INLINE void fill(uint32 n, const Problem& problem, const HeadNorm& norm, const Job& job) const {
    constexpr int TOGETHER = 3;  // More would spill registers.
    const QueryNormalizer normalizer = {problem, norm, job};
    const int end = problem.keys > FEW_KEYS ? PASSES : PASSES / 2;
    wait_barrier(empty, n % 2 ^ 1);
#pragma unroll 1
    for (int pass = (threadIdx.x / 32 - 1) * TOGETHER; pass < end; pass += QUERY_WARPS * TOGETHER) {
      normalizer.run<TOGETHER>(rows, pass, end);
    }
    arrive(full);
  }

  // A consumer warp's share. No other warp touches those rows.
  INLINE void complete(const Problem& problem, const HeadNorm& norm, int job_index) const {
    if (problem.keys <= FEW_KEYS) {
      const QueryNormalizer normalizer = {problem, norm, Job(problem, job_index)};
      const int consumer = threadIdx.x / 32 - 4;
      __syncwarp();
      normalizer.run<2>(rows, PASSES / 2 + 2 * consumer, PASSES);
      __syncwarp();
    }
  }

  // As a product's left operand, in which pair `2 * group + row` has this lane's two of channels 8 * group and on.
  INLINE void take(uint32 n, Pair (&queries)[PADDED_HEAD / 4]) const {
    wait_barrier(full, n % 2);
#pragma unroll
    for (int i = 0; i < PADDED_HEAD / 4; i++) {
      const int channel = i / 2 * 8 + threadIdx.x % 4 * 2;
      queries[i] = i < HEAD / 4 ? *(const Pair*)(rows + strip_row(i % 2) * HEAD + channel) : 0;
    }
    arrive(empty);
  }
};
