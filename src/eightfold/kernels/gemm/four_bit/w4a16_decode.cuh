// From 4-bit codes and their scales to pairs of 16-bit weights. A byte's high nibble is its first code.
//
// Decoding sets the pace as much as memory does, so both ways use as few instructions as they can:
//
//  - An INTEGER code is already a subnormal float, once the bits above it are cleared.
//  - Any other byte of codes is looked up in a table in shared memory, which has the pair for each of the 256.
//    Each lane has a copy of its own, in its own bank, so that look-ups never conflict.
//
// Macros: INTEGER; VALUES (the 16 codes' values as bits of the 16-bit type); SCALE_TYPE (one of `ScaleType`);
// GROUP (the columns that share a scale: 16 or 32n).

#pragma once

#include "w4a16_pairs.cuh"

enum ScaleType { FP32, FP16, BF16, E4M3, E8M0 };

constexpr int SCALE_BYTES = SCALE_TYPE == FP32 ? 4 : SCALE_TYPE == FP16 || SCALE_TYPE == BF16 ? 2 : 1;
constexpr int RUN = 32;  // the columns in 16 bytes of codes
// The most columns, up to 128, that never straddle two groups.
constexpr int SPAN = GROUP % 128 == 0 ? 128 : GROUP % 64 == 0 ? 64 : GROUP % 32 == 0 ? 32 : 16;

// ---- Pairs of 16-bit floats

constexpr int MANTISSA_BITS = BFLOAT16 ? 7 : 10;
constexpr int BIAS = BFLOAT16 ? 127 : 15;  // of the exponent, and also the largest exponent

__host__ __device__ constexpr u32 twice(u32 bits) { return bits * 0x10001; }
__host__ __device__ constexpr u32 two_to_the(int exponent) { return (BIAS + exponent) << MANTISSA_BITS; }

constexpr u32 ONE = twice(two_to_the(0));
constexpr u32 MINUS_ZERO = twice(0x8000);  // adding it changes nothing; as a mask, the signs

INLINE u32 multiply_pairs(u32 a, u32 b) { return fma_pairs(a, b, MINUS_ZERO); }
INLINE float from_bfloat16(u16 bits) { return __uint_as_float(u32(bits) << 16); }

// ---- Scales and zero points

// The bits of one scale of an array.
INLINE u32 scale_bits(const u8* scale) {
  if (SCALE_BYTES == 4) return *reinterpret_cast<const u32*>(scale);
  return SCALE_BYTES == 2 ? *reinterpret_cast<const u16*>(scale) : *scale;
}

INLINE float stored_scale(u32 bits) {
  if (SCALE_TYPE == FP32) return __uint_as_float(bits);
  if (SCALE_TYPE == FP16) return from_float16(bits);
  if (SCALE_TYPE == BF16) return from_bfloat16(bits);
  if (SCALE_TYPE == E8M0) return __uint_as_float(bits << 23);
  // e4m3's bits in float32's places. The factor makes up the difference in exponent bias.
  return __uint_as_float((bits & 0x80) << 24 | (bits & 0x7F) << 20) * 0x1p120f;
}

// Even the largest power of two leaves a subnormal integer too small by this factor.
constexpr float SCALE_FACTOR = INTEGER ? 1 << (MANTISSA_BITS - 1) : 1;

// What the values from `decode` are multiplied by, as a pair. In float16, an integer's stored scale must be under 128.
INLINE u32 scale_pair(u32 bits) {
  if (SCALE_TYPE == E8M0 && BFLOAT16 && !INTEGER) return twice(bits << MANTISSA_BITS);
  return narrow_twice(stored_scale(bits) * SCALE_FACTOR);
}

constexpr u32 SYMMETRIC_ZERO_POINT = 8;

// Minus the zero point, as small as the integers that it is added to.
INLINE u32 offset_pair(u32 zero_point) { return multiply_pairs(twice(zero_point), MINUS_ZERO | twice(two_to_the(BIAS))); }

// ---- Codes

constexpr int ENTRY_BYTES = 32 * 4;  // of the table
constexpr int TABLE_BYTES = INTEGER ? 0 : 256 * ENTRY_BYTES;  // at the start of shared memory

// Every thread of the block calls this. The block must then synchronize before it decodes.
INLINE void fill_table(u8* table) {
  constexpr u32 values[16] = {VALUES};
  u32 own_value = 0;  // not by an index, which would put the values in local memory
#pragma unroll
  for (int code = 0; code < 16; ++code) own_value += (threadIdx.x % 16 == code) * values[code];
  for (u32 place = 16 * threadIdx.x; place < TABLE_BYTES; place += 16 * blockDim.x) {
    const u32 byte = place / ENTRY_BYTES;
    const u32 pair = __shfl_sync(~0u, own_value, byte / 16) | __shfl_sync(~0u, own_value, byte % 16) << 16;
    *reinterpret_cast<uint4*>(table + place) = {pair, pair, pair, pair};
  }
}

INLINE u32 integer_values(u32 codes, int byte, u32 offset) {
  // The byte's two codes go to the low ends of two halves. From the lowest byte up, the selector takes the high
  // nibble (0 + byte), zeros (C, the sign of a low nibble's byte), the low nibble (4 + byte), and zeros.
  const u32 selector = 0xC4C0 + 0x101 * byte;
  const u32 subnormals = prmt(codes & 0xF0F0F0F0, codes & 0x0F0F0F0F, selector);
  constexpr u32 FACTORS = two_to_the(BIAS - 4) | two_to_the(BIAS) << 16;  // the first code is still four bits up
  return fma_pairs(subnormals, FACTORS, offset);
}

// A dot product of bytes picks the byte and finds its entry, all in one instruction.
INLINE u32 table_values(const u8* table, u32 codes, int byte) {
  return *reinterpret_cast<const u32*>(table + __dp4a(codes, u32(ENTRY_BYTES) << 8 * byte, threadIdx.x % 32 * 4));
}

// The values of the two codes in one byte of a word, before their scale. Only integers use `offset`.
INLINE u32 decode(const u8* table, u32 codes, int byte, u32 offset) {
  return INTEGER ? integer_values(codes, byte, offset) : table_values(table, codes, byte);
}
