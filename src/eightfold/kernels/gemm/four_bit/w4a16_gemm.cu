// GEMM of 4-bit weights and a few 16-bit tokens, on the tensor cores of every NVIDIA GPU since Turing.
//
// out[M, N] = x[M, K] @ decoded weight[N, K].T + bias
//
//  - A warp takes 32 weight rows, on the instruction's 16-row side. A block's warps share out rows (ROW_WARPS ways)
//    and take turns along K, in steps of 128. They add their sums in a fixed order.
//  - Each warp streams its codes through a ring of its own in shared memory, so the loop has no barrier. On Hopper
//    it fills the ring before it waits for the kernels before it (programmatic dependent launch).
//  - `ldmatrix` gives each of a row's four threads 8 of every 32 columns. The order of K does not matter to a sum,
//    so x is read to match, straight into registers and in whole sectors.
//  - Scales multiply the weights, two at a time. The global scale waits for the sum, which keeps its precision.
//
// With NORM, x is (x + residual) * norm. The RMS is a factor on a whole row of the result, so it waits too.
// With GATED, a warp has 16 rows of each half of the weight, and the result is ACTIVATION(gate) * up.
// With experts, `order` lists the M output rows by expert, and output row m takes row m / spread of x.
//
// Other macros: TOKENS (8n); WARPS; STAGES (of a ring); GROUP (16 or 32n; divides K); ZERO_POINTS; CONSTANT_WEIGHT.
// K is a multiple of 32.

#include "activation.cuh"
#include "token_tiles.cuh"
#include "w4a16_decode.cuh"

constexpr int STEP = 128;
constexpr int RUN = 32;  // the columns in 16 bytes of codes
constexpr int RUNS = STEP / RUN;
constexpr int WARP_ROWS = 32;
constexpr int OWN_ROWS = WARP_ROWS / 8;  // a thread has row `lane / 4`, and every eighth after it
constexpr int STAGE_BYTES = WARP_ROWS * STEP / 2;
constexpr int TOKEN_TILES = TOKENS / 8;
constexpr int K_WARPS = WARPS / ROW_WARPS;
constexpr int HALVES = GATED ? 2 : 1;
constexpr int WARP_OUTPUTS = WARP_ROWS / HALVES;
constexpr int TILE_OUTPUTS = ROW_WARPS * WARP_OUTPUTS;
// The most columns that share a scale in every step.
constexpr int SPAN = GROUP % 128 == 0 ? 128 : GROUP % 64 == 0 ? 64 : GROUP % 32 == 0 ? 32 : 16;

// Once the rings are empty, shared memory holds the warps' sums, and with NORM their sums of squares.
struct Parts {
  float sums[K_WARPS][TOKENS][ROW_WARPS][WARP_ROWS];
  float squares[K_WARPS][TOKENS];
};
static_assert((NORM ? sizeof(Parts) : sizeof(Parts::sums)) <= WARPS * STAGES * STAGE_BYTES);

struct alignas(16) Pairs {
  u32 at[4];
};

// One expert's weight, or the only one.
struct Weight {
  const uint4* codes;
  const u8* scales;
  const u8* zero_points;
  int outputs;  // the rows of one half, if GATED
  int k;

  // The weight row behind a warp's row. Rows past the end repeat the last one, and are not stored.
  INLINE u32 row(int first_output, int warp_row) const {
    return warp_row / WARP_OUTPUTS * outputs + min(first_output + warp_row % WARP_OUTPUTS, outputs - 1);
  }
};

// A warp's ring. A stage holds one step as [row][run], with runs swapped about so that `ldmatrix` has no conflicts.
struct Ring {
  u32 base;
  int lane;

  INLINE u32 offset(int stage, int row, int run) const {
    return base + stage * STAGE_BYTES + 16 * (RUNS * row + (run ^ row / 2 % RUNS));
  }

  // Runs past K keep stale codes. Those decode to finite weights, and meet zeros in x.
  INLINE void request(const Weight& weight, const u32 (&rows)[OWN_ROWS], int step, int stage) const {
    const int run = RUNS * step + lane % 4;
    const int runs = weight.k / RUN;
    if (run < runs) {
#pragma unroll
      for (int r = 0; r < OWN_ROWS; ++r)
        copy_16_bytes(offset(stage, 8 * r + lane / 4, lane % 4), weight.codes + (rows[r] * runs + run));
    }
    commit_copies();
  }

  INLINE void take(u32 (&codes)[RUNS][OWN_ROWS], int stage) const {
    wait_for_copies<STAGES - 1>();
    __syncwarp();
#pragma unroll
    for (int run = 0; run < RUNS; ++run) load_matrices(codes[run], offset(stage, lane, run));
    __syncwarp();
  }
};

// Scales go straight to registers when they are needed, so they must not come from memory then.
INLINE void prefetch_row(const u8* grid, u32 row, int row_bytes, int k_warp) {
  constexpr int SECTOR = 32;
  for (int byte = SECTOR * k_warp; byte < row_bytes; byte += SECTOR * K_WARPS) prefetch(grid + (row * row_bytes + byte));
}

INLINE void decode_run(const Weight& weight, const u32 (&rows)[OWN_ROWS], const u32 (&codes)[OWN_ROWS], int step,
                       int run, int quarter, u32 (&pairs)[OWN_ROWS][4]) {
  const int column = STEP * step + (SPAN >= RUN ? RUN * run / SPAN * SPAN : RUN * run + quarter / 2 * SPAN);
  const u32 group = u32(min(column, weight.k - SPAN)) / GROUP;
#pragma unroll
  for (int r = 0; r < OWN_ROWS; ++r) {
    const u32 index = rows[r] * (u32(weight.k) / GROUP) + group;
    const u32 zero_point = ZERO_POINTS ? __ldg(weight.zero_points + index) : 8;
    decode(codes[r], zero_point, load_scale(weight.scales, index), pairs[r]);
  }
}

// Not `__ldg`, which the compiler could move above the wait for the kernel that writes x.
INLINE Pairs load_if(bool exists, const Pairs* source) { return exists ? *source : Pairs{}; }

INLINE Pairs add(Pairs a, const Pairs& b) {
#pragma unroll
  for (int i = 0; i < 4; ++i) a.at[i] = fma_pairs(a.at[i], ONE, b.at[i]);
  return a;
}

// Returns `sum * norm`. The tensor cores add sum @ sum.T to `gram`, whose diagonal has the sums of squares.
INLINE Pairs weigh(Pairs sum, const Pairs& norm, float (&gram)[4]) {
#pragma unroll
  for (int i = 0; i < 4; i += 2) multiply_add(gram, sum.at + i, sum.at + i, sum.at + i);
#pragma unroll
  for (int i = 0; i < 4; ++i) sum.at[i] = fma_pairs(sum.at[i], norm.at[i], MINUS_ZERO);
  return sum;
}

INLINE float rounded(float value) { return widen(narrow(value)); }

extern "C" __global__ void __launch_bounds__(32 * WARPS, 16 / WARPS)
w4a16_gemm(const Pairs* x, const uint4* codes, const u8* scales, const u8* zero_points, const float* global_scales,
           const u16* bias, const int* order, const int* starts, const float* row_weights, const Pairs* residual,
           const Pairs* norm, Pairs* new_residual, u16* out, i64 m, i64 n, i64 k, i64 experts, i64 spread, float eps) {
  const int lane = threadIdx.x % 32;
  const int line = lane / 4;
  const int quarter = lane % 4;
  const int warp = threadIdx.x / 32;
  const int k_warp = warp % K_WARPS;
  const int row_warp = warp / K_WARPS;

  // The kernel after a grouped GEMM may count on final routes, so it must not start before this wait is over.
  const bool starts_early = CONSTANT_WEIGHT && !order;
  if (!starts_early) wait_for_earlier_kernels();
  let_next_kernel_start();

  // Neighbouring blocks have the same rows and other tokens, so that they share the weight in L2.
  const int outputs = n / HALVES;
  const int token_tiles = gridDim.x / ((outputs + TILE_OUTPUTS - 1) / TILE_OUTPUTS);
  const int tile = blockIdx.x % token_tiles;
  const int tile_output = blockIdx.x / token_tiles * TILE_OUTPUTS;
  const Tokens tokens = order ? find_tile(order, starts, experts, tile) : Tokens{nullptr, 0, tile * TOKENS, int(m)};
  if (tokens.first == tokens.stop) return;

  const i64 first_row = tokens.expert * n;
  const int groups = u32(k) / GROUP;
  const Weight weight{codes + first_row * (k / RUN), scales + first_row * groups * SCALE_BYTES,
                      ZERO_POINTS ? zero_points + first_row * groups : nullptr, outputs, int(k)};
  const int warp_output = tile_output + row_warp * WARP_OUTPUTS;
  u32 rows[OWN_ROWS];
#pragma unroll
  for (int r = 0; r < OWN_ROWS; ++r) rows[r] = weight.row(warp_output, 8 * r + line);

  const Ring ring{u32(warp * STAGES * STAGE_BYTES), lane};
  prefetch_row(weight.scales, weight.row(warp_output, lane), groups * SCALE_BYTES, k_warp);
  if (ZERO_POINTS) prefetch_row(weight.zero_points, weight.row(warp_output, lane), groups, k_warp);
#pragma unroll
  for (int stage = 0; stage < STAGES; ++stage) ring.request(weight, rows, k_warp + stage * K_WARPS, stage);
  if (starts_early) wait_for_earlier_kernels();

  const int x_width = k / 8;  // in units of `Pairs`
  i64 x_rows[TOKEN_TILES];    // where each of this thread's tokens starts; negative past the last token
#pragma unroll
  for (int t = 0; t < TOKEN_TILES; ++t) {
    const int token = tokens[8 * t + line];
    x_rows[t] = token < 0 ? -1 : i64(token / int(spread)) * x_width;
  }

  float sums[TOKEN_TILES][OWN_ROWS / 2][4] = {};
  float grams[TOKEN_TILES][4] = {};
#pragma unroll 1
  for (int step = k_warp, stage = 0; step * STEP < k; step += K_WARPS, stage = (stage + 1) % STAGES) {
    u32 step_codes[RUNS][OWN_ROWS];
    ring.take(step_codes, stage);
    ring.request(weight, rows, step + STAGES * K_WARPS, stage);
#pragma unroll
    for (int run = 0; run < RUNS; ++run) {
      u32 weights[OWN_ROWS][4];
      decode_run(weight, rows, step_codes[run], step, run, quarter, weights);
      const int place = (STEP * step + RUN * run) / 8 + quarter;
#pragma unroll
      for (int t = 0; t < TOKEN_TILES; ++t) {
        const bool exists = x_rows[t] >= 0 && place < x_width;
        Pairs values = load_if(exists, x + x_rows[t] + place);
        if (NORM) {
          const Pairs sum = add(values, load_if(exists, residual + x_rows[t] + place));
          values = weigh(sum, load_if(exists, norm + place), grams[t]);
        }
#pragma unroll
        for (int pair = 0; pair < 4; pair += 2)
#pragma unroll
          for (int r = 0; r < OWN_ROWS; r += 2)
            multiply_add(sums[t][r / 2], weights[r] + pair, weights[r + 1] + pair, values.at + pair);
      }
    }
  }

  __syncthreads();
  Parts& parts = *reinterpret_cast<Parts*>(shared);
#pragma unroll
  for (int t = 0; t < TOKEN_TILES; ++t) {
#pragma unroll
    for (int r = 0; r < OWN_ROWS; ++r)
#pragma unroll
      for (int i = 0; i < 2; ++i)
        parts.sums[k_warp][8 * t + 2 * quarter + i][row_warp][8 * r + line] = sums[t][r / 2][r % 2 * 2 + i];
    const bool has_diagonal = line / 2 == quarter;
    if (NORM && row_warp == 0 && has_diagonal) parts.squares[k_warp][8 * t + line] = line % 2 ? grams[t][1] : grams[t][0];
  }
  __syncthreads();

  // With NORM there is one tile of tokens, and the blocks share out its new residual.
  if (NORM)
    for (int place = 32 * WARPS * blockIdx.x + threadIdx.x; place < m * x_width; place += 32 * WARPS * gridDim.x)
      new_residual[place] = add(x[place], residual[place]);

  const int in_tile = threadIdx.x % TILE_OUTPUTS;
  const int output = tile_output + in_tile;
  if (output >= outputs) return;
  for (int index = threadIdx.x / TILE_OUTPUTS; index < TOKENS; index += 32 * WARPS / TILE_OUTPUTS) {
    const int token = tokens[index];
    if (token < 0) return;
    float squares = 0;
#pragma unroll
    for (int part = 0; NORM && part < K_WARPS; ++part) squares += parts.squares[part][index];
    float values[HALVES];
#pragma unroll
    for (int half = 0; half < HALVES; ++half) {
      const i64 row = first_row + half * outputs + output;
      float total = 0;
#pragma unroll
      for (int part = 0; part < K_WARPS; ++part)
        total += parts.sums[part][index][in_tile / WARP_OUTPUTS][half * WARP_OUTPUTS + in_tile % WARP_OUTPUTS];
      if (NORM) total *= rsqrtf(squares / k + eps);
      if (global_scales) total *= global_scales[row];
      if (bias) total += widen(bias[row]);
      values[half] = row_weights ? total * row_weights[token] : total;
    }
    float result = values[0];
    if (GATED) {
      const auto [gate, logit, up] = gating(rounded(values[0]), rounded(values[HALVES - 1]));
      result = __fdividef(gate, 1 + __expf(-logit)) * up;
    }
    out[i64(token) * outputs + output] = narrow(result);
  }
}
