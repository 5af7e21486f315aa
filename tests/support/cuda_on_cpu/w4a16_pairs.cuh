// Stands in for the header of this name, with each instruction as the PTX manual describes it.

#pragma once

using u8 = unsigned char;
using u16 = unsigned short;
using u32 = unsigned int;
using i64 = long long;

#define INLINE inline

INLINE float from_float16(u16 bits) { return std::bit_cast<_Float16>(bits); }
INLINE float value_of(u16 bits) { return BFLOAT16 ? __uint_as_float(u32(bits) << 16) : from_float16(bits); }

INLINE u16 narrow(float value) {
  if (!BFLOAT16) return std::bit_cast<u16>(_Float16(value));
  const u32 bits = std::bit_cast<u32>(value);
  return std::isnan(value) ? 0x7FFF : (bits + 0x7FFF + (bits >> 16 & 1)) >> 16;
}

INLINE u32 narrow_twice(float value) { return narrow(value) * 0x10001u; }

INLINE u32 prmt(u32 first, u32 second, u32 selector) {
  const unsigned long long bytes = first | (unsigned long long)second << 32;
  u32 result = 0;
  for (int i = 0; i < 4; ++i) {
    const u32 nibble = selector >> 4 * i & 0xF;
    const u32 byte = bytes >> 8 * (nibble & 7) & 0xFF;
    result |= (nibble & 8 ? (byte >> 7) * 0xFF : byte) << 8 * i;
  }
  return result;
}

INLINE u32 fma_pairs(u32 a, u32 b, u32 c) {
  const auto half = [&](int shift) {
    return u32(narrow(std::fma(value_of(a >> shift), value_of(b >> shift), value_of(c >> shift)))) << shift;
  };
  return half(0) | half(16);
}
