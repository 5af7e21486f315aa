// What Hopper's attention kernels share: pages in shared memory, softmax in base 2, and quantized output.
//
// One TMA request brings one head of one page, as [2 groups of keys][HALVES][8 keys][128 bytes] under the
// 128-byte swizzle. So in a run of pages, groups of eight keys lie evenly apart, which wgmma needs.
//
// Macros: KV_HEADS; SHARE (query heads for each); SIZE (of a head); CHUNK (or 0); QUANTIZED; BFLOAT16; FP8_CACHE.

#include "sm90.cuh"

namespace attention {

constexpr int PAGE = 16, PIECES = SIZE / (FP8_CACHE ? 16 : 8);  // of 16 bytes, in a key
constexpr int HALVES = PIECES / 8, GROUP_BYTES = 8 * 16 * PIECES, PAGE_BYTES = 2 * GROUP_BYTES;
constexpr int NO_PAGE = -1;  // TMA fills in zeros, and reads nothing
constexpr float NO_SCORE = -1e30f;  // finite, because a row may see nothing at first, and inf - inf is NaN

#if BFLOAT16
#define ELEMENT "bf16"
#else
#define ELEMENT "f16"
#endif

INLINE float minus_infinity() { return __uint_as_float(0xFF800000); }

INLINE int pages_for(int keys) { return u32(keys + PAGE - 1) / PAGE; }

INLINE int first_visible(int position) { return CHUNK ? u32(max(position, 0)) / max(CHUNK, 1) * CHUNK : 0; }

// The host describes a step before its first kernel starts, so this may come before the wait for earlier kernels.
INLINE int read_batch(const int* entry) { return __ldcg(entry); }

// ---- Pages

INLINE void load_box_4d(u32 target, const TensorMap& map, int x, int y, int z, int w, u32 barrier) {
  asm volatile(
      "cp.async.bulk.tensor.4d.shared::cluster.global.mbarrier::complete_tx::bytes [%0], [%1, {%2, %3, %4, %5}], [%6];"
      ::"r"(target), "l"(&map), "r"(x), "r"(y), "r"(z), "r"(w), "r"(barrier) : "memory");
}

INLINE void load_page(u32 target, const TensorMap& map, int page, int kv_head, u32 barrier) {
  load_box_4d(target, map, 0, 0, HALVES * kv_head, 2 * page, barrier);
}

// Where the 16-byte `piece` of a key lies in a run of pages.
INLINE u32 piece_offset(u32 key, u32 piece) {
  return key / 8 * GROUP_BYTES + piece / 8 * 1024 + key % 8 * 128 + 16 * (piece % 8 ^ key % 8);
}

// A warp zeroes values from key `used` to the end of its page. Unused slots may hold NaN, and 0 x NaN is NaN.
INLINE void clear_rest_of_page(u32 values, u32 used, int lane) {
#pragma unroll 1
  for (u32 key = used + lane / PIECES; key < PAGE * pages_for(used); key += 32 / PIECES)
    asm volatile("st.shared.v4.b32 [%0], {0, 0, 0, 0};" ::"r"(values + piece_offset(key, lane % PIECES)) : "memory");
}

// Four matrices of 8 x 8. Lane l names row l % 8 of matrix l / 8.
INLINE void read_matrices(u32 (&pairs)[4], u32 source) {
  asm volatile("ldmatrix.sync.aligned.m8n8.x4.shared.b16 {%0, %1, %2, %3}, [%4];"
               : "=r"(pairs[0]), "=r"(pairs[1]), "=r"(pairs[2]), "=r"(pairs[3]) : "r"(source) : "memory");
}

// ---- Arithmetic

INLINE float power_of_two(float exponent) {
  asm("ex2.approx.ftz.f32 %0, %0;" : "+f"(exponent));
  return exponent;
}

// Padding saw no key, and stays zero.
INLINE float inverse_or_zero(float total) { return total == 0 ? 0 : __fdividef(1, total); }

// The largest among lanes whose numbers differ only in the bits from LOW to HIGH.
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
