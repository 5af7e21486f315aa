// The activations of gated GEMMs, as `silu_mul` defines them. The macro ACTIVATION names one.

#pragma once

#include "sigmoid.cuh"

enum Activation { SILU, GELU_TANH, CLAMPED_SWIGLU };

// Every activation gives gate * sigmoid(logit) * up.
struct Gating {
  float gate, logit, up;
};

// The comparisons let a NaN pass, so that it reaches the logits.
__device__ __forceinline__ Gating gating(float gate, float up) {
  constexpr float GELU_LINEAR = 1.5957691216057308f, GELU_CUBIC = 0.044715f * GELU_LINEAR;
  constexpr float SWIGLU_LIMIT = 7, SWIGLU_ALPHA = 1.702f;
  if (ACTIVATION == GELU_TANH) return {gate, gate * (GELU_LINEAR + GELU_CUBIC * gate * gate), up};
  if (ACTIVATION == CLAMPED_SWIGLU) {
    gate = gate > SWIGLU_LIMIT ? SWIGLU_LIMIT : gate;
    up = up > SWIGLU_LIMIT ? SWIGLU_LIMIT : up < -SWIGLU_LIMIT ? -SWIGLU_LIMIT : up;
    return {gate, SWIGLU_ALPHA * gate, up + 1};
  }
  return {gate, gate, up};
}

__device__ __forceinline__ float gated(float gate, float up) {
  const Gating terms = gating(gate, up);
  return terms.gate * sigmoid(terms.logit) * terms.up;
}
