// Hopper's instructions as functions. NVRTC comes without the toolkit's headers, so nothing is included.
// Macros: BFLOAT16 is 1 for bf16 and 0 for fp16.
#pragma once

#define INLINE __device__ __forceinline__

using uint16 = unsigned short;
using uint32 = unsigned int;
using uint64 = unsigned long long;

using Element = uint16;  // The bits of one 16-bit number.
using Pair = uint32;     // Two neighbouring elements.

struct alignas(64) TensorMap {  // The driver's CUtensorMap.
  uint64 opaque[16];
};

#if BFLOAT16
#define ELEMENT "bf16"
constexpr Pair ONES = 0x3F803F80;
#else
#define ELEMENT "f16"
constexpr Pair ONES = 0x3C003C00;
#endif

// Numbers

INLINE Pair pack(float first, float second) {
  Pair pair;
  asm("cvt.rn." ELEMENT "x2.f32 %0, %1, %2;" : "=r"(pair) : "f"(second), "f"(first));
  return pair;
}

INLINE float2 unpack(Pair pair) {
  float2 values;
  asm("{.reg .b16 a, b; mov.b32 {a, b}, %2; cvt.f32." ELEMENT " %0, a; cvt.f32." ELEMENT " %1, b;}"
      : "=f"(values.x), "=f"(values.y)
      : "r"(pair));
  return values;
}

INLINE Pair multiply_add(Pair x, Pair factor, Pair addend) {
  Pair result;
  asm("fma.rn." ELEMENT "x2 %0, %1, %2, %3;" : "=r"(result) : "r"(x), "r"(factor), "r"(addend));
  return result;
}

INLINE uint16 pack_fp8(float first, float second) {
  uint16 bytes;
  asm("cvt.rn.satfinite.e4m3x2.f32 %0, %1, %2;" : "=h"(bytes) : "f"(second), "f"(first));
  return bytes;
}

INLINE uint32 round_to_int8(float value) {
  return __float2int_rn(fminf(fmaxf(value, -127.0f), 127.0f)) & 0xFF;
}

INLINE uint16 pack_int8(float first, float second) {
  return round_to_int8(first) | round_to_int8(second) << 8;
}

INLINE float exp2_approximate(float exponent) {
  float power;
  asm("ex2.approx.ftz.f32 %0, %1;" : "=f"(power) : "f"(exponent));
  return power;
}

INLINE float reciprocal_approximate(float value) {
  float reciprocal;
  asm("rcp.approx.ftz.f32 %0, %1;" : "=f"(reciprocal) : "f"(value));
  return reciprocal;
}

constexpr uint32 ALL_LANES = 0xFFFFFFFF;

// Over each aligned group of LANES lanes.
template <int LANES>
INLINE float sum_over_lanes(float value) {
#pragma unroll
  for (int distance = 1; distance < LANES; distance *= 2) {
    value += __shfl_xor_sync(ALL_LANES, value, distance);
  }
  return value;
}

// Barriers. They and the tiles are named by their addresses in shared memory.

INLINE void init_barrier(uint32 barrier, uint32 arrivals) {
  asm volatile("mbarrier.init.shared::cta.b64 [%0], %1;" ::"r"(barrier), "r"(arrivals));
}

INLINE void publish_barriers() {
  asm volatile("fence.mbarrier_init.release.cluster; fence.proxy.async;" ::: "memory");
}

INLINE void wait_barrier(uint32 barrier, uint32 parity) {
  asm volatile(
      "{.reg .pred done; AGAIN: mbarrier.try_wait.parity.shared::cta.b64 done, [%0], %1;"
      "@done bra DONE; bra AGAIN; DONE: }" ::"r"(barrier), "r"(parity)
      : "memory");
}

INLINE void arrive(uint32 barrier) {
  asm volatile("mbarrier.arrive.shared::cta.b64 _, [%0];" ::"r"(barrier) : "memory");
}

// The warp arrives once at the barrier with this address in each of the cluster's blocks. It has no branch, after
// which the compiler would not keep the matmuls' descriptors in uniform registers.
INLINE void arrive_in_cluster(uint32 barrier, uint32 blocks) {
  asm volatile(
      "{.reg .b32 remote; .reg .pred acts; setp.lt.u32 acts, %1, %2; @acts mapa.shared::cluster.u32 remote, %0, %1;"
      "@acts mbarrier.arrive.shared::cluster.b64 _, [remote];}" ::"r"(barrier), "r"(threadIdx.x % 32), "r"(blocks)
      : "memory");
}

INLINE void expect_bytes(uint32 barrier, uint32 bytes) {
  asm volatile("mbarrier.arrive.expect_tx.shared::cta.b64 _, [%0], %1;" ::"r"(barrier), "r"(bytes) : "memory");
}

INLINE void sync_cluster() {
  asm volatile("barrier.cluster.arrive; barrier.cluster.wait;" ::: "memory");
}

// A TMA copy of one box. Whatever lies outside the tensor reads as zeros.
INLINE void copy_box(const TensorMap* map, uint32 destination, uint32 barrier, int4 corner) {
  asm volatile(
      "cp.async.bulk.tensor.4d.shared::cluster.global.mbarrier::complete_tx::bytes [%0], [%1, {%3, %4, %5, %6}], [%2];"
      ::"r"(destination), "l"(map), "r"(barrier), "r"(corner.x), "r"(corner.y), "r"(corner.z), "r"(corner.w)
      : "memory");
}

// The same, into each block of `block_mask`.
INLINE void multicast_box(const TensorMap* map, uint32 destination, uint32 barrier, int4 corner, uint16 block_mask) {
  asm volatile(
      "cp.async.bulk.tensor.4d.shared::cluster.global.mbarrier::complete_tx::bytes.multicast::cluster"
      " [%0], [%1, {%3, %4, %5, %6}], [%2], %7;" ::"r"(destination), "l"(map), "r"(barrier),
      "r"(corner.x), "r"(corner.y), "r"(corner.z), "r"(corner.w), "h"(block_mask)
      : "memory");
}

// Warpgroup matmuls. They run in the background, from `wgmma_commit` until `wgmma_wait`.

// For a matrix whose rows have CHUNK_CHANNELS elements, and are swizzled in groups of 8.
INLINE uint64 matrix_descriptor(uint32 address, uint32 leading_bytes) {
  const uint64 start = (address & 0x3FFFF) >> 4;
  const uint64 leading = leading_bytes >> 4;
  const uint64 stride = 8 * CHUNK_CHANNELS * sizeof(Element) >> 4;
  const uint64 swizzle = CHUNK_CHANNELS == 32 ? 2 : 1;
  return start | leading << 16 | stride << 32 | swizzle << 62;
}

// Keeps the compiler from moving any use of these registers across this place.
template <int N>
INLINE void pin(float (&registers)[N]) {
#pragma unroll
  for (int i = 0; i < N; i++) {
    asm volatile("" : "+f"(registers[i])::"memory");
  }
}

template <int N>
INLINE void pin(Pair (&registers)[N]) {
#pragma unroll
  for (int i = 0; i < N; i++) {
    asm volatile("" : "+r"(registers[i])::"memory");
  }
}

INLINE void wgmma_fence() {
  asm volatile("wgmma.fence.sync.aligned;" ::: "memory");
}

INLINE void wgmma_commit() {
  asm volatile("wgmma.commit_group.sync.aligned;" ::: "memory");
}

template <int STILL_RUNNING>
INLINE void wgmma_wait() {
  asm volatile("wgmma.wait_group.sync.aligned %0;" ::"n"(STILL_RUNNING) : "memory");
}

#define SUMS_4(i) "+f"(sums[i]), "+f"(sums[i + 1]), "+f"(sums[i + 2]), "+f"(sums[i + 3])
#define SUMS_20(i) SUMS_4(i), SUMS_4(i + 4), SUMS_4(i + 8), SUMS_4(i + 12), SUMS_4(i + 16)
#define OPERANDS_44                                                                            \
  "%0, %1, %2, %3, %4, %5, %6, %7, %8, %9, %10, %11, %12, %13, %14, %15, %16, %17, %18, %19, " \
  "%20, %21, %22, %23, %24, %25, %26, %27, %28, %29, %30, %31, %32, %33, %34, %35, %36, %37, " \
  "%38, %39, %40, %41, %42, %43"
#define OPERANDS_64 \
  OPERANDS_44 ", %44, %45, %46, %47, %48, %49, %50, %51, %52, %53, %54, %55, %56, %57, %58, %59, %60, %61, %62, %63"

// sums[64 x 128] = left[64 x 16] @ right[128 x 16].T, plus the old sums if `accumulate`.
// If BY_ROWS, `right` is [16 x 128], and is not transposed.
template <bool BY_ROWS>
INLINE void wgmma_128_columns(float (&sums)[64], const Pair* left, uint64 right, int accumulate) {
  asm volatile(
      "{.reg .pred add; setp.ne.b32 add, %69, 0;"
      "wgmma.mma_async.sync.aligned.m64n128k16.f32." ELEMENT "." ELEMENT
      " {" OPERANDS_64 "}, {%64, %65, %66, %67}, %68, add, 1, 1, %70;}"
      : SUMS_20(0), SUMS_20(20), SUMS_20(40), SUMS_4(60)
      : "r"(left[0]), "r"(left[1]), "r"(left[2]), "r"(left[3]), "l"(right), "r"(accumulate), "n"((int)BY_ROWS));
}

// sums[64 x 88] += left[64 x 16] @ right[16 x 88]
INLINE void wgmma_88_columns(float (&sums)[44], const Pair* left, uint64 right) {
  asm volatile(
      "wgmma.mma_async.sync.aligned.m64n88k16.f32." ELEMENT "." ELEMENT
      " {" OPERANDS_44 "}, {%44, %45, %46, %47}, %48, 1, 1, 1, 1;"
      : SUMS_20(0), SUMS_20(20), SUMS_4(40)
      : "r"(left[0]), "r"(left[1]), "r"(left[2]), "r"(left[3]), "l"(right));
}
