// The running softmax of Dao's FlashAttention, over the two rows that a lane has of a warpgroup's matmul.
//
// A score is a power of two, less its row's max: the queries are scaled, and their padding holds the max. A tile's
// own maximum is looked for only in the first tile, and where the weights come out too large for fp16.
#pragma once

#include "head_norm.cuh"
#include "matmuls.cuh"

struct Softmax {
  static constexpr int SCORES = TILE_KEYS / 2;
  static constexpr float LARGEST_SUM = 32768;
  static constexpr float LARGEST_SCORE = 15;

  float row_max[2] = {0, 0};
  float total[2] = {0, 0};  // Of this lane's columns, in the tiles that were accepted.
  float sum[2];             // And in this tile.
  float decay[2];           // What the last move of the max does to earlier weights.

  INLINE void weigh(Pair (&weights)[SCORES / 2], const float (&scores)[SCORES]) {
#pragma unroll
    for (int i = 0; i < SCORES; i += 2) {
      const float first = exp2_approximate(scores[i]);
      const float second = exp2_approximate(scores[i + 1]);
      weights[i / 2] = pack(first, second);
      sum[row_of(i)] = i < 4 ? first + second : sum[row_of(i)] + (first + second);
    }
  }

  // In any row of the warp.
  INLINE bool may_have_overflowed() const {
    return __any_sync(ALL_LANES, fmaxf(sum[0], sum[1]) > LARGEST_SUM);
  }

  // The same before `weigh`, for a caller that has no registers to keep the scores in.
  INLINE bool would_overflow(const float (&scores)[SCORES]) const {
    float tops[4] = {};
#pragma unroll
    for (int i = 0; i < SCORES; i++) {
      tops[i % 4] = fmaxf(tops[i % 4], scores[i]);
    }
    return __any_sync(ALL_LANES, fmaxf(fmaxf(tops[0], tops[1]), fmaxf(tops[2], tops[3])) > LARGEST_SCORE);
  }

  INLINE void accept() {
    total[0] += sum[0];
    total[1] += sum[1];
  }

  // To each row's highest score in this tile, but by `least` or more. `padding` is the queries' last two pairs.
  INLINE void move_peak(float (&scores)[SCORES], Pair* padding, float least) {
#pragma unroll
    for (int row = 0; row < 2; row++) {
      float even = least;
      float odd = least;
#pragma unroll
      for (int i = 2 * row; i < SCORES; i += 4) {
        even = fmaxf(even, scores[i]);
        odd = fmaxf(odd, scores[i + 1]);
      }
      float top = fmaxf(even, odd);
      top = fmaxf(top, __shfl_xor_sync(ALL_LANES, top, 1));
      top = fmaxf(top, __shfl_xor_sync(ALL_LANES, top, 2));

      const Pair addend = padding_that_adds(-(row_max[row] + top));
      const float new_max = -added_by_padding(addend);
      const float rise = new_max - row_max[row];
      padding[row] = threadIdx.x % 4 == 0 ? addend : 0;
      row_max[row] = new_max;
      decay[row] = exp2_approximate(-rise);
#pragma unroll
      for (int i = 2 * row; i < SCORES; i += 4) {
        scores[i] -= rise;
        scores[i + 1] -= rise;
      }
    }
  }

  template <int N>
  INLINE void rescale(float (&output)[N]) {
    total[0] *= decay[0];
    total[1] *= decay[1];
#pragma unroll
    for (int i = 0; i < N; i++) {
      output[i] *= decay[row_of(i)];
    }
  }
};
