// The layer norm of one head of a query or key, and its rotation: `layers.rotate(layers.norm(x))`, in float32.
// Macros: EPSILON.
#pragma once

#include "ptx.cuh"

constexpr int HALF_HEAD = HEAD / 2;  // A channel turns with the one this far on.

// A key's padding starts with these two numbers, so a query's can add any amount to all of its scores.
constexpr float COARSE_UNIT = 256;
constexpr float FINE_UNIT = 1;

INLINE Pair padding_that_adds(float amount) {
  const float coarse = unpack(pack(amount / COARSE_UNIT, 0)).x;
  return pack(coarse, (amount - coarse * COARSE_UNIT) / FINE_UNIT);
}

// Nearly the amount that was asked for.
INLINE float added_by_padding(Pair padding) {
  return unpack(padding).x * COARSE_UNIT + unpack(padding).y * FINE_UNIT;
}

struct HeadNorm {
  const Element* weight;
  const Element* bias;
  const float* cos;  // [tokens, HALF_HEAD], like `sin`.
  const float* sin;
};

// `layers.Epilogue`, with one element for each of a token's channels. Either may be null.
struct Epilogue {
  const Element* scale;
  const Element* bias;
};

// What one lane has of a head: COUNT pairs of the first half, and their partners in the second.
template <int COUNT>
struct HeadPart {
  Pair first[COUNT];
  Pair second[COUNT];
};

template <int COUNT>
struct HeadEpilogue {
  HeadPart<COUNT> scale;
  HeadPart<COUNT> bias;

  INLINE HeadPart<COUNT> apply(HeadPart<COUNT> part) const {
#pragma unroll
    for (int i = 0; i < COUNT; i++) {
      part.first[i] = multiply_add(part.first[i], scale.first[i], bias.first[i]);
      part.second[i] = multiply_add(part.second[i], scale.second[i], bias.second[i]);
    }
    return part;
  }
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

  static INLINE Part filled(Pair pair) {
    Part part;
#pragma unroll
    for (int i = 0; i < COUNT; i++) {
      part.first[i] = pair;
      part.second[i] = pair;
    }
    return part;
  }

  static INLINE HeadEpilogue<COUNT> load_epilogue(const Epilogue& epilogue, int head) {
    const Part scale = epilogue.scale ? load(epilogue.scale + head * HEAD) : filled(ONES);
    const Part bias = epilogue.bias ? load(epilogue.bias + head * HEAD) : filled(0);
    return {scale, bias};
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

  // Times `gain`. Every lane of the warp must call it.
  static INLINE Part normalize(const Part& raw, const Part& weight, const Part& bias, const Angles<COUNT>& angles,
                               float gain) {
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
      const float2 cos = {angles.cos[i].x * gain, angles.cos[i].y * gain};
      const float2 sin = {angles.sin[i].x * gain, angles.sin[i].y * gain};
      rotated.first[i] = pack(a.x * cos.x - b.x * sin.x, a.y * cos.y - b.y * sin.y);
      rotated.second[i] = pack(b.x * cos.x + a.x * sin.x, b.y * cos.y + a.y * sin.y);
    }
    return rotated;
  }
};
