// From 4-bit codes and their scales to pairs of 16-bit weights.
//
//  - An integer code is put in the last bits of a float whose last bit counts one. Subtracting that float with
//    the zero point in the same bits is exact.
//  - Any other code is looked up in a table that lives in registers, as a plane of low bytes and one of high
//    bytes. `prmt` picks bytes by the nibbles of a word, so the codes are its selector as they come.
//
// Macros: INTEGER, or else LOW_BYTES and HIGH_BYTES (four words each); SCALE_TYPE (one of `ScaleType`).

#pragma once

#include "w4a16_instructions.cuh"

enum ScaleType { FLOAT32, FLOAT16, BFLOAT16, E4M3, E8M0 };
constexpr int SCALE_BYTES = SCALE_TYPE == FLOAT32 ? 4 : SCALE_TYPE == FLOAT16 || SCALE_TYPE == BFLOAT16 ? 2 : 1;

__host__ __device__ constexpr u32 twice(u32 bits) { return bits * 0x10001; }

constexpr u32 ONE = twice(BFLOAT ? 0x3F80 : 0x3C00);
constexpr u32 MINUS_ZERO = twice(0x8000);                   // adding it changes nothing; as a mask, the signs
constexpr u32 COUNTS_ONES = twice(BFLOAT ? 0x4300 : 0x6400);  // 128 or 1,024

INLINE float from_bfloat16(u16 bits) { return __uint_as_float(u32(bits) << 16); }
INLINE float widen(u16 bits) { return BFLOAT ? from_bfloat16(bits) : from_float16(bits); }

// A scale in the 16-bit type.
INLINE u16 load_scale(const u8* scales, u32 index) {
  if (SCALE_TYPE == FLOAT32) return narrow(__ldg(reinterpret_cast<const float*>(scales) + index));
  if (SCALE_BYTES == 2) {
    const u16 bits = __ldg(reinterpret_cast<const u16*>(scales) + index);
    if (SCALE_TYPE == (BFLOAT ? BFLOAT16 : FLOAT16)) return bits;
    return narrow(SCALE_TYPE == FLOAT16 ? from_float16(bits) : from_bfloat16(bits));
  }
  const u32 byte = __ldg(scales + index);
  if (SCALE_TYPE == E8M0) return BFLOAT ? byte << 7 : narrow(__uint_as_float(byte << 23));
  // e4m3's bits in float32's places. The factor makes up the difference in exponent bias.
  return narrow(__uint_as_float((byte & 0x80) << 24 | (byte & 0x7F) << 20) * 0x1p120f);
}

#if INTEGER
INLINE void code_values(u32 codes, u32 zero_point, u32 (&pairs)[4]) {
  const u32 minus_zero_point = MINUS_ZERO | COUNTS_ONES | twice(zero_point);
#pragma unroll
  for (int byte = 0; byte < 4; ++byte) {
    const u32 both = prmt(codes >> 4, codes, byte | (4 + byte) << 8);  // a byte's high nibble is its first code
    pairs[byte] = fma_pairs(mask_and_set(both, twice(0xF), COUNTS_ONES), ONE, minus_zero_point);
  }
}
#else
// `prmt` reaches eight bytes, so both halves of the plane are looked up, and each code's top bit chooses.
INLINE u32 look_up(u32 within, u32 choice, u32 a, u32 b, u32 c, u32 d) {
  return prmt(prmt(a, b, within), prmt(c, d, within), choice);
}

INLINE void code_values(u32 codes, u32, u32 (&pairs)[4]) {
  const u32 within = codes & 0x77777777;
  const u32 choice = mask_and_set(codes >> 1, 0x44444444, 0x32103210);
#pragma unroll
  for (int half = 0; half < 2; ++half) {
    const u32 low = look_up(within >> 16 * half, choice >> 16 * half, LOW_BYTES);
    const u32 high = look_up(within >> 16 * half, choice >> 16 * half, HIGH_BYTES);
    // A byte's high nibble is its first code, and was looked up second.
    pairs[2 * half] = prmt(low, high, 0x4051);
    pairs[2 * half + 1] = prmt(low, high, 0x6273);
  }
}
#endif

// A word's eight codes as four scaled pairs, in the order of K.
INLINE void decode(u32 codes, u32 zero_point, u16 scale, u32 (&pairs)[4]) {
  code_values(codes, zero_point, pairs);
#pragma unroll
  for (u32& pair : pairs) pair = fma_pairs(pair, twice(scale), MINUS_ZERO);
}
