// The sigmoid in four instructions.

#pragma once

__device__ __forceinline__ float sigmoid(float logit) {
  constexpr float LOG2_E = 1.4426950408889634f;
  float power, result;
  asm("ex2.approx.ftz.f32 %0, %1;" : "=f"(power) : "f"(logit * -LOG2_E));
  asm("rcp.approx.ftz.f32 %0, %1;" : "=f"(result) : "f"(1 + power));
  return result;
}
