// The running softmax of Dao's FlashAttention, over the two rows that a lane has of a warpgroup's product.
// A lane's sums go in fours: two neighbouring columns of its first row, then the same two of its second.
#pragma once

#include "ptx.cuh"

#define NEGATIVE_INFINITY __int_as_float(0xFF800000)

INLINE constexpr int row_of(int sum) {
  return sum / 2 % 2;
}

struct Softmax {
  // The peak moves only when a logit is this many powers of two above it, which spares most rescaling.
  static constexpr float SLACK = 8;

  float peak[2] = {NEGATIVE_INFINITY, NEGATIVE_INFINITY};
  float total[2] = {0, 0};  // Of this lane's columns.
  float decay[2];

  // Turns scores into weights. Returns whether the output so far must be multiplied by `decay`.
  template <int N>
  INLINE bool exponentiate(float (&scores)[N], float rate) {
    float top[2];
#pragma unroll
    for (int row = 0; row < 2; row++) {
      float even = scores[2 * row];
      float odd = scores[2 * row + 1];
#pragma unroll
      for (int i = 4; i < N; i += 4) {
        even = fmaxf(even, scores[i + 2 * row]);
        odd = fmaxf(odd, scores[i + 2 * row + 1]);
      }
      top[row] = fmaxf(even, odd) * rate;
    }

    const bool moved = __any_sync(ALL_LANES, top[0] > peak[0] + SLACK || top[1] > peak[1] + SLACK);
    if (moved) {
#pragma unroll
      for (int row = 0; row < 2; row++) {
        float new_peak = fmaxf(top[row], __shfl_xor_sync(ALL_LANES, top[row], 1));
        new_peak = fmaxf(new_peak, __shfl_xor_sync(ALL_LANES, new_peak, 2));
        new_peak = fmaxf(new_peak, peak[row]);
        decay[row] = exp2_approximate(peak[row] - new_peak);
        total[row] *= decay[row];
        peak[row] = new_peak;
      }
    }

#pragma unroll
    for (int i = 0; i < N; i++) {
      scores[i] = exp2_approximate(fmaf(scores[i], rate, -peak[row_of(i)]));
      total[row_of(i)] += scores[i];
    }
    return moved;
  }
};
