// What Hopper's attention kernels share: the batch, softmax in base 2, and quantized output.
//
// Macros: BFLOAT16; FP8_CACHE.

#include "sm90.cuh"

namespace attention {

constexpr int PAGE = 16;
constexpr int NO_PAGE = -1;  // TMA fills in zeros, and reads nothing
constexpr float NO_SCORE = -1e30f;  // finite, because a row's first keys may all be masked, and inf - inf is NaN
constexpr float SLACK = 8;  // weights may grow to 2^8, which float16 holds, before a row's sums are rescaled

#if BFLOAT16
#define ELEMENT "bf16"
#else
#define ELEMENT "f16"
#endif

// An e4m3 cache is multiplied in float16, to which two codes widen in one instruction.
#if FP8_CACHE
#define OPERAND "f16"
#else
#define OPERAND ELEMENT
#endif

extern __shared__ __align__(1024) u8 shared[];

template <class T>
INLINE T& shared_at(u32 offset) { return *reinterpret_cast<T*>(shared + offset); }

// ---- The batch and its pages

struct Batch {
  const int *query_start, *lengths, *page_start, *pages;
  int sequences;
};

// The host describes a step before its first kernel starts, so this may come before the wait for earlier kernels.
INLINE int read_batch(const int* entry) { return __ldcg(entry); }

INLINE int pages_for(int keys) { return u32(keys + PAGE - 1) / PAGE; }

INLINE void load_box_4d(u32 target, const TensorMap& map, int x, int y, int z, int w, u32 barrier) {
  asm volatile(
      "cp.async.bulk.tensor.4d.shared::cluster.global.mbarrier::complete_tx::bytes [%0], [%1, {%2, %3, %4, %5}], [%6];"
      ::"r"(target), "l"(&map), "r"(x), "r"(y), "r"(z), "r"(w), "r"(barrier) : "memory");
}

// Where the 16-byte `piece` of a row of 128 bytes lies.
INLINE u32 swizzled(u32 row, u32 piece) { return row * 128 + 16 * (piece ^ row % 8); }

// Four matrices of 8 x 8. Lane l gives the address of row l % 8 of matrix l / 8.
INLINE void read_matrices(u32 (&pairs)[4], u32 source) {
  asm volatile("ldmatrix.sync.aligned.m8n8.x4.shared.b16 {%0, %1, %2, %3}, [%4];"
               : "=r"(pairs[0]), "=r"(pairs[1]), "=r"(pairs[2]), "=r"(pairs[3]) : "r"(source) : "memory");
}

// ---- Arithmetic

INLINE float minus_infinity() { return __uint_as_float(0xFF800000); }

INLINE u32 operand_pair(float low, float high) {
  u32 pair;
  asm("cvt.rn." OPERAND "x2.f32 %0, %1, %2;" : "=r"(pair) : "f"(high), "f"(low));
  return pair;
}

INLINE u32 as_operands(u32 pair) { return FP8_CACHE ? operand_pair(widen(pair), widen(pair >> 16)) : pair; }

INLINE void widen_codes(u32 codes, u32& low_pair, u32& high_pair) {
  asm("{ .reg .b16 low, high; mov.b32 {low, high}, %2; cvt.rn.f16x2.e4m3x2 %0, low; cvt.rn.f16x2.e4m3x2 %1, high; }"
      : "=r"(low_pair), "=r"(high_pair) : "r"(codes));
}

// Sixteen codes become two pieces of float16, which are neighbours under the swizzle.
INLINE void widen_to(u32 offset, uint4 codes) {
  uint4 low, high;
  widen_codes(codes.x, low.x, low.y), widen_codes(codes.y, low.z, low.w);
  widen_codes(codes.z, high.x, high.y), widen_codes(codes.w, high.z, high.w);
  shared_at<uint4>(offset) = low, shared_at<uint4>(offset ^ 16) = high;
}

INLINE float power_of_two(float exponent) {
  asm("ex2.approx.ftz.f32 %0, %0;" : "+f"(exponent));
  return exponent;
}

// Padding saw no key, and stays zero.
INLINE float inverse_or_zero(float total) { return total == 0 ? 0 : __fdividef(1, total); }

// The maximum over the lanes whose numbers differ only in the bits from LOW to HIGH.
template <int LOW, int HIGH>
INLINE float largest_across(float value) {
#pragma unroll
  for (int bit = LOW; bit <= HIGH; bit *= 2) value = fmaxf(value, __shfl_xor_sync(~0u, value, bit));
  return value;
}

template <int LOW, int HIGH>
INLINE float sum_across(float value) {
#pragma unroll
  for (int bit = LOW; bit <= HIGH; bit *= 2) value += __shfl_xor_sync(~0u, value, bit);
  return value;
}

// Inclusive prefix sum over the lanes of a warp.
INLINE int sum_up_to(int lane, int value) {
#pragma unroll
  for (int distance = 1; distance < 32; distance *= 2) {
    const int before = __shfl_up_sync(~0u, value, distance);
    if (lane >= distance) value += before;
  }
  return value;
}

template <int COUNT>
INLINE float largest_magnitude(const u32 (&pairs)[COUNT]) {
  u32 largest = pairs[0];
#pragma unroll
  for (int i = 1; i < COUNT; ++i) asm("max.xorsign.abs." ELEMENT "x2 %0, %0, %1;" : "+r"(largest) : "r"(pairs[i]));
  return fmaxf(fabsf(widen(largest)), fabsf(widen(largest >> 16)));
}

// Turns a group of 16-bit values into e4m3 codes.
struct Encoder {
  float scale, inverse;

  INLINE explicit Encoder(float largest) : scale(fmaxf(largest / 448, 0x1p-126f)), inverse(__frcp_rn(scale)) {}

  // Correcting by the exact remainder gives the rounded quotient in three instructions.
  INLINE float divide(u16 bits) const {
    const float value = widen(bits), estimate = __fmul_rn(value, inverse);
    return __fmaf_rn(-__fmaf_rn(estimate, scale, -value), inverse, estimate);
  }

  INLINE u32 four_codes(u32 first_pair, u32 second_pair) const {
    u32 codes;
    asm("{ .reg .b16 low, high; cvt.rn.satfinite.e4m3x2.f32 low, %2, %1; cvt.rn.satfinite.e4m3x2.f32 high, %4, %3;\n"
        "mov.b32 %0, {low, high}; }" : "=r"(codes)
        : "f"(divide(first_pair)), "f"(divide(first_pair >> 16)), "f"(divide(second_pair)),
          "f"(divide(second_pair >> 16)));
    return codes;
  }
};

}  // namespace attention
