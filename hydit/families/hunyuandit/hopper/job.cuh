// What a launch of the attention kernel is given, and how its blocks divide that.
#pragma once

#include "head_norm.cuh"

struct Problem {
  const Element* queries;
  void* out;                    // [batch, tokens, heads, HEAD]
  const Element* output_scale;  // One for each of a token's channels, or null.
  Epilogue query_epilogue;
  Epilogue value_epilogue;  // A row's weights sum to 1, so it can come after the mixing.
  float output_factor;
  float rate;  // From a logit to a power of two.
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

  INLINE Job(int sample, int head, int first_token) : sample(sample), head(head), first_token(first_token) {}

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
};

constexpr int WARP_QUERIES = 16;

// Where in the strip a lane's first or second row is, for the strip's `warp`-th warp. It may lie past the last token.
INLINE int strip_row(int warp, int row) {
  return WARP_QUERIES * warp + threadIdx.x % 32 / 4 + 8 * row;
}
