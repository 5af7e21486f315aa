// The instructions that decode 4-bit codes into pairs of 16-bit floats. The macro BFLOAT16 chooses the type.

#pragma once

using u8 = unsigned char;
using u16 = unsigned short;
using u32 = unsigned int;
using i64 = long long;

#define INLINE __device__ __forceinline__

#if BFLOAT16
#define HALF "bf16"
#else
#define HALF "f16"
#endif

// A pair of the value, rounded.
INLINE u32 narrow_twice(float value) {
#if TURING  // it has no conversion to a pair
  u16 bits;
  asm("cvt.rn.f16.f32 %0, %1;" : "=h"(bits) : "f"(value));
  return bits * 0x10001;
#else
  u32 pair;
  asm("cvt.rn." HALF "x2.f32 %0, %1, %1;" : "=r"(pair) : "f"(value));
  return pair;
#endif
}

INLINE float from_float16(u16 bits) {
  float value;
  asm("cvt.f32.f16 %0, %1;" : "=f"(value) : "h"(bits));
  return value;
}

// Each of the selector's four low nibbles picks one of the eight bytes. With its top bit set, it takes only
// that byte's sign, and fills a byte with it.
INLINE u32 prmt(u32 first, u32 second, u32 selector) {
  u32 bytes;
  asm("prmt.b32 %0, %1, %2, %3;" : "=r"(bytes) : "r"(first), "r"(second), "r"(selector));
  return bytes;
}

// a * b + c on pairs. Subnormal numbers keep their value.
INLINE u32 fma_pairs(u32 a, u32 b, u32 c) {
  asm("fma.rn." HALF "x2 %0, %0, %1, %2;" : "+r"(a) : "r"(b), "r"(c));
  return a;
}
