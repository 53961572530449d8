// Every strip of queries reads all the keys, so they are normalised and padded once, before attention.
#pragma once

#include "head_norm.cuh"

// A warp takes one token. `out` has PADDED_HEAD channels a head. With a null `norm`, keys are only padded.
// Heads go in and out by way of shared memory, so that global memory is read and written 16 bytes to a lane.
extern "C" __global__ void __launch_bounds__(128, 8)
prepare_keys(const Element* keys, Element* out, Epilogue epilogue, HeadNorm norm,
             int stride, int batch, int tokens, int heads) {
  using Lanes = HeadLanes<8>;
  constexpr int HEADS_AT_ONCE = 32 / 8;
  constexpr int ROUNDS = 4;
  constexpr int HEADS = ROUNDS * HEADS_AT_ONCE;
  constexpr int PIECES = HEAD / 8;
  constexpr int PADDED_PIECES = PADDED_HEAD / 8;
  __shared__ uint4 room[4][HEADS * PADDED_PIECES];
  uint4* const staged = room[threadIdx.x / 32];
  const int row = blockIdx.x * (blockDim.x / 32) + threadIdx.x / 32;
  const int lane = threadIdx.x % 32;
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
  for (int start = 0; start < heads; start += HEADS) {
    const int count = min(HEADS, heads - start);
    const uint4* source = (const uint4*)(keys + (uint64)row * stride + start * HEAD);
    uint4 pieces[HEADS * PADDED_PIECES / 32];
#pragma unroll
    for (int i = 0; i < HEADS * PADDED_PIECES / 32; i++) {
      const int head = min((32 * i + lane) / PADDED_PIECES, count - 1);
      const int piece = (32 * i + lane) % PADDED_PIECES;
      pieces[i] = piece < PIECES ? source[head * PIECES + piece] : uint4{pack(COARSE_UNIT, FINE_UNIT), 0, 0, 0};
    }
#pragma unroll
    for (int i = 0; i < HEADS * PADDED_PIECES / 32; i++) {
      staged[32 * i + lane] = pieces[i];
    }
    __syncwarp();
    if (epilogue.bias || norm.weight) {
#pragma unroll
      for (int round = 0; round < ROUNDS; round++) {
        const int head = round * HEADS_AT_ONCE + lane / 8;
        Element* const own = (Element*)staged + head * PADDED_HEAD;
        Lanes::Part part = Lanes::load(own);
        if (epilogue.bias) {
          part = Lanes::load_epilogue(epilogue, min(start + head, heads - 1)).apply(part);
        }
        Lanes::store(own, norm.weight ? Lanes::normalize(part, weight, bias, angles, 1) : part);
      }
    }
    __syncwarp();
    uint4* destination = (uint4*)(out + ((uint64)row * heads + start) * PADDED_HEAD);
#pragma unroll
    for (int i = 0; i < HEADS * PADDED_PIECES / 32; i++) {
      if (32 * i + lane < count * PADDED_PIECES) {
        destination[32 * i + lane] = staged[32 * i + lane];
      }
    }
    __syncwarp();
  }
}
