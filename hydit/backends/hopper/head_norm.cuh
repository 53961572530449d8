// The layer norm of one head of a query or key, and its rotation: `layers.rotate(layers.norm(x))`, in float32.
// Macros: EPSILON.
#pragma once

#include "ptx.cuh"

constexpr int HEAD = 88;
constexpr int HALF_HEAD = HEAD / 2;  // A channel turns with the one this far on.
constexpr int PADDED_HEAD = 96;

struct HeadNorm {
  const Element* weight;
  const Element* bias;
  const float* cos;  // [tokens, HALF_HEAD], like `sin`.
  const float* sin;
};

// What one lane has of a head: COUNT pairs of the first half, and their partners in the second.
template <int COUNT>
struct HeadPart {
  Pair first[COUNT];
  Pair second[COUNT];
};

template <int COUNT>
struct Angles {
  float2 cos[COUNT];
  float2 sin[COUNT];
};

// LANES neighbouring lanes share a head, and take its pairs in turn.
template <int LANES>
struct HeadLanes {
  static constexpr int COUNT = (HALF_HEAD / 2 + LANES - 1) / LANES;
  using Part = HeadPart<COUNT>;

  static INLINE int channel(int i) {
    return 2 * (i * LANES + threadIdx.x % LANES);
  }

  static INLINE bool is_inside(int i) {
    return (i + 1) * LANES <= HALF_HEAD / 2 || channel(i) < HALF_HEAD;
  }

  static INLINE Part load(const Element* head) {
    Part part;
#pragma unroll
    for (int i = 0; i < COUNT; i++) {
      part.first[i] = is_inside(i) ? *(const Pair*)(head + channel(i)) : 0;
      part.second[i] = is_inside(i) ? *(const Pair*)(head + channel(i) + HALF_HEAD) : 0;
    }
    return part;
  }

  static INLINE void store(Element* head, const Part& part) {
#pragma unroll
    for (int i = 0; i < COUNT; i++) {
      if (is_inside(i)) {
        *(Pair*)(head + channel(i)) = part.first[i];
        *(Pair*)(head + channel(i) + HALF_HEAD) = part.second[i];
      }
    }
  }

  static INLINE Angles<COUNT> load_angles(const HeadNorm& norm, int token) {
    Angles<COUNT> angles;
#pragma unroll
    for (int i = 0; i < COUNT; i++) {
      const int at = token * HALF_HEAD + channel(i);
      angles.cos[i] = is_inside(i) ? *(const float2*)(norm.cos + at) : float2{};
      angles.sin[i] = is_inside(i) ? *(const float2*)(norm.sin + at) : float2{};
    }
    return angles;
  }

  static INLINE float2 affine(float2 centred, float factor, Pair weight, Pair bias) {
    const float2 gain = unpack(weight);
    const float2 offset = unpack(bias);
    return {fmaf(centred.x * factor, gain.x, offset.x), fmaf(centred.y * factor, gain.y, offset.y)};
  }

  // Every lane of the warp must call it.
  static INLINE Part normalize(const Part& raw, const Part& weight, const Part& bias, const Angles<COUNT>& angles) {
    float2 first[COUNT];
    float2 second[COUNT];
    float sum = 0;
#pragma unroll
    for (int i = 0; i < COUNT; i++) {
      first[i] = unpack(raw.first[i]);
      second[i] = unpack(raw.second[i]);
      sum += (first[i].x + first[i].y) + (second[i].x + second[i].y);
    }
    const float mean = sum_over_lanes<LANES>(sum) * (1.0f / HEAD);

    float squares = 0;
#pragma unroll
    for (int i = 0; i < COUNT; i++) {
      const float shift = is_inside(i) ? mean : 0;
      first[i] = {first[i].x - shift, first[i].y - shift};
      second[i] = {second[i].x - shift, second[i].y - shift};
      squares += first[i].x * first[i].x + first[i].y * first[i].y;
      squares += second[i].x * second[i].x + second[i].y * second[i].y;
    }
    const float factor = rsqrtf(sum_over_lanes<LANES>(squares) * (1.0f / HEAD) + EPSILON);

    Part rotated;
#pragma unroll
    for (int i = 0; i < COUNT; i++) {
      const float2 a = affine(first[i], factor, weight.first[i], bias.first[i]);
      const float2 b = affine(second[i], factor, weight.second[i], bias.second[i]);
      const float2 cos = angles.cos[i];
      const float2 sin = angles.sin[i];
      rotated.first[i] = pack(a.x * cos.x - b.x * sin.x, a.y * cos.y - b.y * sin.y);
      rotated.second[i] = pack(b.x * cos.x + a.x * sin.x, b.y * cos.y + a.y * sin.y);
    }
    return rotated;
  }
};

// Every strip of queries reads all the keys, so they are normalised once, before attention. A warp takes one token.
// `out` has PADDED_HEAD channels a head, so that each head starts on a 32-byte sector.
extern "C" __global__ void __launch_bounds__(128)
normalize_keys(const Element* keys, Element* out, HeadNorm norm, int stride, int batch, int tokens, int heads) {
  using Lanes = HeadLanes<8>;
  constexpr int HEADS_AT_ONCE = 32 / 8;
  constexpr int ROUNDS = 4;  // Their loads are in flight together.
  const int row = blockIdx.x * (blockDim.x / 32) + threadIdx.x / 32;
  if (row >= batch * tokens) {
    return;
  }
  const auto weight = Lanes::load(norm.weight);
  const auto bias = Lanes::load(norm.bias);
  const auto angles = Lanes::load_angles(norm, row % tokens);
  for (int start = 0; start < heads; start += ROUNDS * HEADS_AT_ONCE) {
    const int first_head = start + threadIdx.x % 32 / 8;
    Lanes::Part raw[ROUNDS];
#pragma unroll
    for (int round = 0; round < ROUNDS; round++) {
      const int head = min(first_head + round * HEADS_AT_ONCE, heads - 1);
      raw[round] = Lanes::load(keys + (uint64)row * stride + head * HEAD);
    }
#pragma unroll
    for (int round = 0; round < ROUNDS; round++) {
      const int head = first_head + round * HEADS_AT_ONCE;
      const auto rotated = Lanes::normalize(raw[round], weight, bias, angles);
      if (head < heads) {
        Lanes::store(out + ((uint64)row * heads + head) * PADDED_HEAD, rotated);
      }
    }
  }
}
