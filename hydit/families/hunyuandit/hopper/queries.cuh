// A job's queries, which spare warps normalise into shared memory while the job before runs.
#pragma once

#include "head_norm.cuh"
#include "job.cuh"
#include "ring.cuh"

constexpr int QUERY_WARPS = 3;  // The producer's warpgroup, but for its first.
constexpr int STRIP_BYTES = STRIP_QUERIES * HEAD * sizeof(Element);
constexpr int PASS_ROWS = 4;  // A warp normalises these at once.
constexpr int PASSES = STRIP_QUERIES / PASS_ROWS;

INLINE int row_in_pass(int pass) {
  return pass * PASS_ROWS + threadIdx.x % 32 / 8;
}

// As a matmul's left operand, in which pair `2 * group + row` has this lane's two of channels 8 * group and on.
INLINE void read_queries(const Element* rows, int warp, Pair (&queries)[PADDED_HEAD / 4]) {
#pragma unroll
  for (int i = 0; i < PADDED_HEAD / 4; i++) {
    const int channel = i / 2 * 8 + threadIdx.x % 4 * 2;
    queries[i] = i < HEAD / 4 ? *(const Pair*)(rows + strip_row(warp, i % 2) * HEAD + channel) : 0;
  }
}

struct QueryNormalizer {
  using Lanes = HeadLanes<32 / PASS_ROWS>;
  const Problem& problem;
  const HeadNorm& norm;
  const Job job;
  const Lanes::Part weight = Lanes::load(norm.weight);
  const Lanes::Part bias = Lanes::load(norm.bias);
  const HeadEpilogue<Lanes::COUNT> epilogue = Lanes::load_epilogue(problem.query_epilogue, job.head);

  // COUNT passes, whose loads are in flight together. Only the first `stored` of them are stored.
  template <int COUNT>
  INLINE void run(Element* rows, int first_pass, int stored = COUNT) const {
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
      if (i < stored) {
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
    wait_barrier(empty, n % 2 ^ 1);
#pragma unroll 1
    for (int pass = (threadIdx.x / 32 - 1) * TOGETHER; pass < PASSES; pass += QUERY_WARPS * TOGETHER) {
      normalizer.run<TOGETHER>(rows, pass, PASSES - pass);
    }
    arrive(full);
  }

  INLINE void take(uint32 n, int warp, Pair (&queries)[PADDED_HEAD / 4]) const {
    wait_barrier(full, n % 2);
    read_queries(rows, warp, queries);
    arrive(empty);
  }
};
