// GEMM of 4-bit weights and a few 16-bit tokens, on the tensor cores of every NVIDIA GPU since Turing.
//
// out[M, N] = x[M, K] @ (table[codes[N, K]] * scales[N, K / GROUP]).T + bias
//
// With experts, `order` lists the M output rows by expert, and output row m takes row m / spread of x.
//
//  - Weights go from global memory to registers, 32 adjacent codes to a load, and take the instruction's
//    16-row side. The order of K does not matter to a sum, so x is read to match and nothing is shuffled.
//  - The table lives in registers, as a plane of low bytes and one of high bytes. `prmt` picks bytes by the
//    nibbles of a word, so the codes are its selector as they come: four weights cost eight of them.
//  - The four threads that share a row span several groups, so scales cannot wait for the sum. They multiply
//    the weights, two at a time, on the floating-point pipe that the lookup leaves idle.
//  - A block's warps take turns along K, and add their sums in a fixed order.
//
// Macros: TOKENS (8n), ROWS (16n), WARPS, GROUP (32n, divides K), BFLOAT, LOW_BYTES and HIGH_BYTES (four words).

#include "token_tiles.cuh"

#if BFLOAT
#define HALF "bf16"
#else
#define HALF "f16"
#endif

using u16 = unsigned short;
using u32 = unsigned int;
using i64 = long long;

constexpr int TOKEN_TILES = TOKENS / 8;
constexpr int OWN_ROWS = ROWS / 8;  // a thread has row `lane / 4`, and every eighth after it
constexpr int RUN = 32;             // the columns of K that one thread takes; four threads make a warp's step

__device__ __forceinline__ u16 narrow(float value) {
  u16 bits;
  asm("cvt.rn." HALF ".f32 %0, %1;" : "=h"(bits) : "f"(value));
  return bits;
}

__device__ __forceinline__ float widen(u16 bits) {
  float value = __uint_as_float(u32(bits) << 16);
  if (!BFLOAT) asm("cvt.f32.f16 %0, %1;" : "=f"(value) : "h"(bits));
  return value;
}

__device__ __forceinline__ u32 prmt(u32 first, u32 second, u32 selector) {
  u32 bytes;
  asm("prmt.b32 %0, %1, %2, %3;" : "=r"(bytes) : "r"(first), "r"(second), "r"(selector));
  return bytes;
}

// `prmt` reaches eight bytes, so both halves of the plane are looked up, and each code's top bit chooses.
__device__ __forceinline__ u32 look_up(u32 within, u32 choice, u32 a, u32 b, u32 c, u32 d) {
  return prmt(prmt(a, b, within), prmt(c, d, within), choice);
}

// A word's eight codes as four scaled pairs, in the order of K.
__device__ __forceinline__ void decode(u32 codes, u32 scale_twice, u32 (&pairs)[4]) {
  const u32 within = codes & 0x77777777, choice = (codes >> 1 & 0x44444444) | 0x32103210;
#pragma unroll
  for (int half = 0; half < 2; ++half) {
    const u32 low = look_up(within >> 16 * half, choice >> 16 * half, LOW_BYTES);
    const u32 high = look_up(within >> 16 * half, choice >> 16 * half, HIGH_BYTES);
    // A byte's high nibble is its first code, and was looked up second.
    pairs[2 * half] = prmt(low, high, 0x4051);
    pairs[2 * half + 1] = prmt(low, high, 0x6273);
  }
#pragma unroll
  for (u32& pair : pairs) asm("fma.rn." HALF "x2 %0, %0, %1, %2;" : "+r"(pair) : "r"(scale_twice), "r"(0x80008000));
}

__device__ __forceinline__ void multiply_add(float (&sums)[4], u32 upper, u32 lower, u32 x) {
  asm("mma.sync.aligned.m16n8k8.row.col.f32." HALF "." HALF ".f32 {%0, %1, %2, %3}, {%4, %5}, {%6}, {%0, %1, %2, %3};"
      : "+f"(sums[0]), "+f"(sums[1]), "+f"(sums[2]), "+f"(sums[3])
      : "r"(upper), "r"(lower), "r"(x));
}

struct alignas(16) Words {
  u32 at[4];
};

__device__ __forceinline__ Words load_if(bool wanted, const uint4* address) {
  const uint4 words = wanted ? __ldg(address) : uint4{};
  return {words.x, words.y, words.z, words.w};
}

struct Runs {
  Words codes[OWN_ROWS];
  float scales[OWN_ROWS];
};

extern "C" __global__ void __launch_bounds__(32 * WARPS, 16 / WARPS)
w4a16_gemm(const uint4* x, const uint4* codes, const float* scales, const u16* bias, const int* order,
           const int* starts, const float* row_weights, u16* out, i64 m, i64 n, i64 k, i64 experts, i64 spread) {
  extern __shared__ float parts[];  // [WARPS][TOKENS][ROWS]
  const int warp = threadIdx.x / 32, line = threadIdx.x % 32 / 4, quarter = threadIdx.x % 4;
  const int height = n, runs = k / RUN, tiles_along_n = (height + ROWS - 1) / ROWS;
  const int tile = blockIdx.x / tiles_along_n, top = blockIdx.x % tiles_along_n * ROWS;
  const Tokens tokens = order ? find_tile(order, starts, experts, tile) : Tokens{nullptr, 0, tile * TOKENS, int(m)};
  if (tokens.first == tokens.stop) return;

  codes += tokens.expert * n * runs;
  scales += tokens.expert * n * (k / GROUP);
  auto fetch = [&](int run) {
    Runs fetched;
#pragma unroll
    for (int r = 0; r < OWN_ROWS; ++r) {
      const u32 index = min(top + 8 * r + line, height - 1) * runs + run;  // rows past the end are not stored
      fetched.codes[r] = load_if(run < runs, codes + index);
      fetched.scales[r] = run < runs ? __ldg(scales + index / (GROUP / RUN)) : 0.0f;
    }
    return fetched;
  };
  const uint4* x_rows[TOKEN_TILES];
#pragma unroll
  for (int t = 0; t < TOKEN_TILES; ++t) {
    const int token = tokens[8 * t + line];
    x_rows[t] = token < 0 ? nullptr : x + token / int(spread) * (k / 8);
  }

  float sums[TOKEN_TILES][ROWS / 16][4] = {};
  Runs next = fetch(4 * warp + quarter);
  for (int first = 4 * warp; first < runs; first += 4 * WARPS) {
    const int run = first + quarter;
    const Runs now = next;
    next = fetch(run + 4 * WARPS);  // in flight while this step computes
#pragma unroll
    for (int word = 0; word < 4; ++word) {
      u32 weights[OWN_ROWS][4];
#pragma unroll
      for (int r = 0; r < OWN_ROWS; ++r) decode(now.codes[r].at[word], narrow(now.scales[r]) * 0x10001u, weights[r]);
#pragma unroll
      for (int t = 0; t < TOKEN_TILES; ++t) {
        const Words values = load_if(x_rows[t] && run < runs, x_rows[t] + 4 * run + word);
#pragma unroll
        for (int pair = 0; pair < 4; ++pair)
#pragma unroll
          for (int r = 0; r < OWN_ROWS; r += 2)
            multiply_add(sums[t][r / 2], weights[r][pair], weights[r + 1][pair], values.at[pair]);
      }
    }
  }

  float* own = parts + (warp * TOKENS + 2 * quarter) * ROWS + line;
#pragma unroll
  for (int t = 0; t < TOKEN_TILES; ++t)
#pragma unroll
    for (int r = 0; r < OWN_ROWS; ++r) {
      own[8 * t * ROWS + 8 * r] = sums[t][r / 2][r % 2 * 2];
      own[(8 * t + 1) * ROWS + 8 * r] = sums[t][r / 2][r % 2 * 2 + 1];
    }
  __syncthreads();

  const int row = top + threadIdx.x % ROWS;
  for (int index = threadIdx.x / ROWS; index < TOKENS; index += 32 * WARPS / ROWS) {
    const int token = tokens[index];
    if (token < 0 || row >= height) return;
    float total = bias ? widen(bias[row]) : 0.0f;
#pragma unroll
    for (int part = 0; part < WARPS; ++part) total += parts[(part * TOKENS + index) * ROWS + row - top];
    out[token * n + row] = narrow(row_weights ? total * row_weights[token] : total);
  }
}
