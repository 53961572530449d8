// From a job's sums to its output, in the format that the next layer reads.
// Macros: OUTPUT_FP8 or OUTPUT_INT8 is 1 for such an output.
#pragma once

#include "job.cuh"
#include "softmax.cuh"

// The first of a lane's two channels in each group of 8, among all of a token's.
INLINE int output_channel(const Job& job, int group) {
  return job.head * HEAD + 8 * group + threadIdx.x % 4 * 2;
}

INLINE void scale_channels(float (&output)[HEAD / 2], const Job& job, const Element* scales) {
#pragma unroll
  for (int i = 0; i < HEAD / 2; i += 2) {
    const float2 scale = unpack(*(const Pair*)(scales + output_channel(job, i / 4)));
    output[i] *= scale.x;
    output[i + 1] *= scale.y;
  }
}

INLINE void shift_channels(float (&output)[HEAD / 2], const Job& job, const Element* biases) {
#pragma unroll
  for (int i = 0; i < HEAD / 2; i += 2) {
    const float2 bias = unpack(*(const Pair*)(biases + output_channel(job, i / 4)));
    output[i] += bias.x;
    output[i + 1] += bias.y;
  }
}

#if OUTPUT_FP8 || OUTPUT_INT8
using OutputPair = uint16;

INLINE OutputPair pack_output(const Problem& problem, float first, float second) {
  first *= problem.output_factor;
  second *= problem.output_factor;
  return OUTPUT_FP8 ? pack_fp8(first, second) : pack_int8(first, second);
}
#else
using OutputPair = Pair;

INLINE OutputPair pack_output(const Problem&, float first, float second) {
  return pack(first, second);
}
#endif

// Every load comes before the first store, which the compiler could not move it past.
INLINE void finish(const Problem& problem, const Job& job, float (&output)[HEAD / 2], const Softmax& softmax) {
  float factors[2];
#pragma unroll
  for (int row = 0; row < 2; row++) {
    factors[row] = reciprocal_approximate(sum_over_lanes<4>(softmax.total[row]));
  }
#pragma unroll
  for (int i = 0; i < HEAD / 2; i++) {
    output[i] *= factors[row_of(i)];
  }
  if (problem.value_epilogue.scale) {
    scale_channels(output, job, problem.value_epilogue.scale);
  }
  if (problem.value_epilogue.bias) {
    shift_channels(output, job, problem.value_epilogue.bias);
  }
  if ((OUTPUT_FP8 || OUTPUT_INT8) && problem.output_scale) {
    scale_channels(output, job, problem.output_scale);
  }
}

INLINE void store(const Problem& problem, const Job& job, int warp, const float (&output)[HEAD / 2]) {
#pragma unroll
  for (int row = 0; row < 2; row++) {
    const int token = job.first_token + strip_row(warp, row);
    const uint64 row_start = ((uint64)job.sample * problem.tokens + token) * problem.heads * HEAD;
    OutputPair* pairs = (OutputPair*)problem.out + (row_start + output_channel(job, 0)) / 2;
    if (token < problem.tokens) {
#pragma unroll
      for (int group = 0; group < HEAD / 8; group++) {
        const int i = 4 * group + 2 * row;
        pairs[4 * group] = pack_output(problem, output[i], output[i + 1]);
      }
    }
  }
}

// The same by way of shared memory that has room for the warp's rows, from which whole rows are written at once.
INLINE void store_through(void* room, const Problem& problem, const Job& job, int warp,
                          const float (&output)[HEAD / 2]) {
  struct alignas(4 * sizeof(OutputPair)) Group {
    OutputPair pairs[4];
  };
  constexpr int GROUPS = HEAD / 8;
  Group* const staged = (Group*)room;
#pragma unroll
  for (int i = 0; i < HEAD / 2; i += 2) {
    Group& group = staged[strip_row(0, row_of(i)) * GROUPS + i / 4];
    group.pairs[threadIdx.x % 4] = pack_output(problem, output[i], output[i + 1]);
  }
  __syncwarp();

  const int first = job.first_token + warp * WARP_QUERIES;
  const uint64 first_head = ((uint64)job.sample * problem.tokens + first) * problem.heads + job.head;
  const int count = min(WARP_QUERIES, problem.tokens - first) * GROUPS;
#pragma unroll
  for (int start = 0; start < WARP_QUERIES * GROUPS; start += 32) {
    const int at = start + threadIdx.x % 32;
    if (at < count) {
      ((Group*)problem.out)[first_head * GROUPS + (at / GROUPS * problem.heads * GROUPS + at % GROUPS)] = staged[at];
    }
  }
  __syncwarp();
}
