// Every strip of queries reads all the keys, so they are normalised and padded once, before attention.
#pragma once

#include "head_norm.cuh"

// A warp takes one token. `out` has PADDED_HEAD channels a head. With a null `norm`, keys are only padded.
extern "C" __global__ void __launch_bounds__(128, 5)
prepare_keys(const Element* keys, Element* out, Epilogue epilogue, HeadNorm norm,
             int stride, int batch, int tokens, int heads) {
  using Lanes = HeadLanes<8>;
  constexpr int HEADS_AT_ONCE = 32 / 8;
  constexpr int ROUNDS = 4;  // Their loads are in flight together.
  const int row = blockIdx.x * (blockDim.x / 32) + threadIdx.x / 32;
  const int lane = threadIdx.x % 8;
  if (row >= batch * tokens) {
    return;
  }
  Lanes::Part weight = {};
  Lanes::Part bias = {};
  Angles<Lanes::COUNT> angles = {};
  if (norm.weight) {
    weight = Lanes::load(norm.weight);
    bias = Lanes::load(norm.bias);
    angles = Lanes::load_angles(norm, row % tokens);
  }
  for (int start = 0; start < heads; start += ROUNDS * HEADS_AT_ONCE) {
    const int first_head = start + threadIdx.x % 32 / 8;
    Lanes::Part parts[ROUNDS];
#pragma unroll
    for (int round = 0; round < ROUNDS; round++) {
      const int head = min(first_head + round * HEADS_AT_ONCE, heads - 1);
      parts[round] = Lanes::load(keys + (uint64)row * stride + head * HEAD);
    }
    if (epilogue.bias) {
#pragma unroll
      for (int round = 0; round < ROUNDS; round++) {
        const int head = min(first_head + round * HEADS_AT_ONCE, heads - 1);
        parts[round] = Lanes::load_epilogue(epilogue, head).apply(parts[round]);
      }
    }
    if (norm.weight) {
#pragma unroll
      for (int round = 0; round < ROUNDS; round++) {
        parts[round] = Lanes::normalize(parts[round], weight, bias, angles, 1);
      }
    }
#pragma unroll
    for (int round = 0; round < ROUNDS; round++) {
      const int head = first_head + round * HEADS_AT_ONCE;
      Element* padded = out + ((uint64)row * heads + head) * PADDED_HEAD;
      if (head < heads) {
        Lanes::store(padded, parts[round]);
      }
      if (head < heads && HEAD + 2 * lane < PADDED_HEAD) {
        *(Pair*)(padded + HEAD + 2 * lane) = lane == 0 ? pack(COARSE_UNIT, FINE_UNIT) : 0;
      }
    }
  }
}
