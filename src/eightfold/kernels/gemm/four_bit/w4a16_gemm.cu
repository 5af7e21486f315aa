// GEMM of 4-bit weights and a few 16-bit tokens, on the tensor cores of every NVIDIA GPU since Turing.
//
// out[M, N] = x[M, K] @ decoded weight[N, K].T + bias
//
//  - The weight's rows are shared evenly among `row_tiles` blocks, since decoding takes nearly as long as reading.
//  - A warp takes WARP_ROWS of them, on the instruction's 16-row side. A block's warps share out rows (ROW_WARPS
//    ways) and take turns along K, in steps of 128. They add their sums in a fixed order.
//  - Each warp streams its codes through a ring of its own in shared memory, so the loop has no barrier. On Hopper
//    it fills the ring before it waits for the kernels before it (programmatic dependent launch).
//  - `ldmatrix` gives each of a row's four threads 8 of every 32 columns. The order of K does not matter to a sum,
//    so x is read to match, straight into registers. It and the scales are requested one step ahead.
//  - Four tokens fill only half of the instruction's eight columns. So the columns are folded: the left four hold
//    the first half of a step, and the right four the second. Each thread then loads half as much of x.
//  - A scale multiplies its group's sum. Where groups are too narrow for that to save work, it multiplies the weights.
//
// With NORM, x is (x + residual) * norm. The RMS is a factor on a whole row of the result, so it waits too.
// With GATED, half of a warp's rows are from each half of the weight, and the result is ACTIVATION(gate) * up.
// With GROUPED, `order` lists the M output rows by expert, and output row m takes row m / spread of x.
// With STARTS_EARLY, the weight and any routes were final before this launch began.
//
// Other macros: K (a multiple of 32, and of GROUP); TOKENS (4 or 8n); WARPS; STAGES (of a ring); BLOCKS_PER_SM;
// SHARED_BYTES; ZERO_POINTS; GLOBAL_SCALE.

#include "activation.cuh"
#include "w4a16_loads.cuh"

// ---- Multiplying

constexpr bool SCALES_SUMS = SPAN >= RUN && SPAN >= 16 * OCTETS;
// The runs that are summed before their result is added to the total. They are all in one fold.
constexpr int SEGMENT_RUNS = SCALES_SUMS && SPAN / RUN < OWN_RUNS ? SPAN / RUN : OWN_RUNS;

// A step of one weight row. Its scales are floats if SCALES_SUMS, and else pairs.
struct RowStep {
  const u32* codes;
  u32 scales[OWN_GROUPS], offsets[OWN_GROUPS];
};

INLINE RowStep row_step(const u32 (&codes)[OWN_ROWS][RUNS], const StoredGroups& stored, int r) {
  RowStep row = {codes[r]};
#pragma unroll
  for (int i = 0; i < OWN_GROUPS; ++i) {
    const u32 bits = stored.scales[r][i];
    row.scales[i] = SCALES_SUMS ? __float_as_uint(stored_scale(bits)) : scale_pair(bits);
    row.offsets[i] = offset_pair(ZERO_POINTS ? stored.zero_points[r][i] : SYMMETRIC_ZERO_POINT);
  }
  return row;
}

// Adds one step of 16 weight rows, of which this thread has two.
INLINE void multiply_step(float (&sums)[OCTETS][4], const RowStep* rows, const Pairs (&x)[OCTETS][OWN_RUNS], u32 lane) {
  u32 scales[2], offsets[2];
#pragma unroll
  for (int first = 0; first < RUNS; first += SEGMENT_RUNS) {
    float segment[OCTETS][4] = {};
#pragma unroll
    for (int run = first; run < first + SEGMENT_RUNS; ++run) {
      u32 weights[2][4];
#pragma unroll
      for (int r = 0; r < 2; ++r) {
        if (RUN * run % SPAN == 0) {
          scales[r] = from_owner(rows[r].scales, run, lane);
          offsets[r] = ZERO_POINTS ? from_owner(rows[r].offsets, run, lane) : rows[r].offsets[0];
        }
#pragma unroll
        for (int byte = 0; byte < 4; ++byte) {
          const u32 values = decode(shared, rows[r].codes[run], byte, offsets[r]);
          weights[r][byte] = SCALES_SUMS ? values : multiply_pairs(values, scales[r]);
        }
      }
#pragma unroll
      for (int pair = 0; pair < 4; pair += 2)
#pragma unroll
        for (int octet = 0; octet < OCTETS; ++octet)
          multiply_add(segment[octet], weights[0] + pair, weights[1] + pair, x[octet][run % OWN_RUNS].at + pair);
    }
    // The other fold's columns met the wrong part of x.
    const bool is_own_fold = FOLDS == 1 || lane % 4 / 2 == first / OWN_RUNS;
#pragma unroll
    for (int i = 0; i < 4 * OCTETS; ++i) {
      const float scale = SCALES_SUMS ? __uint_as_float(scales[i / 2 % 2]) : 1;
      if (is_own_fold) sums[i / 4][i % 4] += scale * segment[i / 4][i % 4];
    }
  }
}

// ---- The end of a tile

// Once the rings are empty, shared memory holds the warps' sums, and with NORM their sums of squares.
struct Parts {
  float sums[K_WARPS][COLUMNS][ROW_WARPS * WARP_ROWS + 4];  // padded against bank conflicts
  float squares[K_WARPS][COLUMNS];
  int out_rows[COLUMNS];  // negative past the last token
};
static_assert(sizeof(Parts) <= SHARED_BYTES && TABLE_BYTES + WARPS * Ring::BYTES <= SHARED_BYTES);

INLINE float widen(u16 bits) { return BFLOAT16 ? from_bfloat16(bits) : from_float16(bits); }

INLINE float rounded(float value) {
  const u16 bits = narrow_twice(value);
  return widen(bits);
}

// With NORM there is one tile of tokens, and the blocks share out its new residual. Their last threads do that,
// as those have the fewest outputs to store.
INLINE void store_residual(const Arguments& p) {
  const int first = (32 * WARPS - 1 - threadIdx.x) * gridDim.x + blockIdx.x;
#pragma unroll 1
  for (int place = first; place < p.m * X_WIDTH; place += 32 * WARPS * gridDim.x)
    p.new_residual[place] = add(p.x[place], p.residual[place]);
}

INLINE void store_output(const Arguments& p, const Tile& tile, const Parts& parts, int token, int output) {
  const int out_row = parts.out_rows[token];
  float squares = 0;
#pragma unroll
  for (int part = 0; NORM && part < FOLDS * K_WARPS; ++part)
    squares += parts.squares[part / FOLDS][part % FOLDS * TOKENS + token];
  float values[HALVES];
#pragma unroll
  for (int half = 0; half < HALVES; ++half) {
    const int tile_row = output / WARP_OUTPUTS * WARP_ROWS + half * WARP_OUTPUTS + output % WARP_OUTPUTS;
    float total = 0;
#pragma unroll
    for (int part = 0; part < FOLDS * K_WARPS; ++part)
      total += parts.sums[part / FOLDS][part % FOLDS * TOKENS + token][tile_row];
    if (SCALES_SUMS) total *= SCALE_FACTOR;
    if (NORM) total *= rsqrtf(squares * (1.f / K) + p.eps);
    if (GLOBAL_SCALE) total *= p.global_scales[tile.weight_row(p, half, output)];
    if (p.bias) total += widen(p.bias[tile.weight_row(p, half, output)]);
    values[half] = p.row_weights ? total * p.row_weights[out_row] : total;
  }
  const float result = GATED ? gated(rounded(values[0]), rounded(values[HALVES - 1])) : values[0];
  p.out[i64(out_row) * p.outputs() + tile.first_output + output] = narrow_twice(result);
}

// These have left L2 since the last step, and waiting for them would hold up the whole launch.
INLINE void prefetch_constants(const Arguments& p, const Tile& tile) {
  const int place = 32 * WARPS * blockIdx.x + threadIdx.x;
  if (NORM && place < X_WIDTH) prefetch(p.norm + place);
  if (threadIdx.x / HALVES >= tile.outputs) return;
  const i64 row = tile.weight_row(p, threadIdx.x % HALVES, threadIdx.x / HALVES);
  if (GLOBAL_SCALE) prefetch(p.global_scales + row);
  if (p.bias) prefetch(p.bias + row);
}

extern "C" __global__ void __launch_bounds__(32 * WARPS, BLOCKS_PER_SM)
w4a16_gemm(const Pairs* x, const Pairs* residual, const Pairs* norm, const u8* codes, const u8* scales,
           const u8* zero_points, const float* global_scales, const u16* bias, const int* order, const int* starts,
           const float* row_weights, Pairs* new_residual, u16* out, i64 m, i64 n, i64 experts, i64 spread,
           i64 row_tiles, float eps) {
  const Arguments p{x, residual, norm, codes, scales, zero_points, global_scales, bias, order, starts, row_weights,
                    new_residual, out, int(m), int(n), int(experts), int(spread), int(row_tiles), eps};
  const u32 lane = threadIdx.x % 32;
  const int row_in_octet = lane / 4;
  const int lane_in_row = lane % 4;
  const int warp = threadIdx.x / 32;
  const int k_warp = warp % K_WARPS;
  const int row_warp = warp / K_WARPS;

  if (!INTEGER && !STARTS_EARLY) fill_table(shared);
  if (!STARTS_EARLY) wait_for_earlier_kernels();
  const Tile tile(p);
  if (tile.tokens.first == tile.tokens.stop) {
    if (blockIdx.x == 0) wait_for_earlier_kernels();  // even with no rows at all, this kernel must not end before them
    return;
  }
  int out_rows[OCTETS];
#pragma unroll
  for (int octet = 0; octet < OCTETS; ++octet) out_rows[octet] = tile.tokens[(8 * octet + row_in_octet) % TOKENS];

  const RowPointers rows(p, tile, row_warp * WARP_OUTPUTS + row_in_octet);
  const Ring ring{u32(TABLE_BYTES + warp * Ring::BYTES), lane};
  StoredGroups next_groups;
  if (k_warp < STEPS) next_groups.load(rows, k_warp, lane_in_row);
  ring.request(rows, k_warp, 0);
  prefetch_rows(rows.scales, rows, 4 * k_warp + lane_in_row);
  if (ZERO_POINTS) prefetch_rows(rows.zero_points, rows, 4 * k_warp + lane_in_row);
#pragma unroll
  for (int stage = 1; stage < STAGES; ++stage) ring.request(rows, k_warp + stage * K_WARPS, stage);
  prefetch_constants(p, tile);
  if (!INTEGER && STARTS_EARLY) fill_table(shared);
  if (STARTS_EARLY) wait_for_earlier_kernels();

  int x_rows[OCTETS];
  StoredInput next_x[OCTETS];
#pragma unroll
  for (int octet = 0; octet < OCTETS; ++octet) {
    x_rows[octet] = GROUPED && out_rows[octet] >= 0 ? out_rows[octet] / p.spread : out_rows[octet];
    if (k_warp < STEPS) next_x[octet].load(p, x_rows[octet], k_warp, lane);
  }
  if (!INTEGER) __syncthreads();

  float sums[OWN_ROWS / 2][OCTETS][4] = {};
  float square_sums[OCTETS][4] = {};
  u32 stage = 0;
#pragma unroll 1
  for (u32 step = k_warp; step < STEPS; step += K_WARPS) {
    // Any sooner, and the next kernel's loads would compete with this one's. This must also follow the wait, because
    // a next grouped GEMM reads the routes before its own.
    const bool is_last_request = step + (STAGES + 1) * K_WARPS >= STEPS;
    if (is_last_request) let_next_kernel_start();
    u32 step_codes[OWN_ROWS][RUNS];
    ring.take(step_codes, stage);
    ring.request(rows, step + STAGES * K_WARPS, stage);
    stage = stage + 1 < STAGES ? stage + 1 : 0;

    RowStep row_steps[OWN_ROWS];
#pragma unroll
    for (int r = 0; r < OWN_ROWS; ++r) row_steps[r] = row_step(step_codes, next_groups, r);
    Pairs step_x[OCTETS][OWN_RUNS];
#pragma unroll
    for (int octet = 0; octet < OCTETS; ++octet) next_x[octet].finish(step_x[octet], square_sums[octet]);

    if (step + K_WARPS < STEPS) {
      next_groups.load(rows, step + K_WARPS, lane_in_row);
#pragma unroll
      for (int octet = 0; octet < OCTETS; ++octet) next_x[octet].load(p, x_rows[octet], step + K_WARPS, lane);
    }
    __syncwarp();  // or the compiler would put those loads off until their values are needed

#pragma unroll
    for (int r = 0; r < OWN_ROWS; r += 2) multiply_step(sums[r / 2], row_steps + r, step_x, lane);
  }

  __syncthreads();
  Parts& parts = *reinterpret_cast<Parts*>(shared);
#pragma unroll
  for (int octet = 0; octet < OCTETS; ++octet) {
#pragma unroll
    for (int i = 0; i < 2 * OWN_ROWS; ++i) {
      const int column = 8 * octet + 2 * lane_in_row + i % 2;
      parts.sums[k_warp][column][row_warp * WARP_ROWS + i / 2 * 8 + row_in_octet] = sums[i / 4][octet][i % 4];
    }
    if (warp == 0 && lane_in_row == 0) parts.out_rows[8 * octet + row_in_octet] = out_rows[octet];
    const bool has_diagonal = row_in_octet / 2 == lane_in_row;
    const float diagonal = row_in_octet % 2 ? square_sums[octet][1] : square_sums[octet][0];
    if (NORM && row_warp == 0 && has_diagonal) parts.squares[k_warp][8 * octet + row_in_octet] = diagonal;
  }
  __syncthreads();

  if (NORM) store_residual(p);
  const int tokens = min(tile.tokens.stop - tile.tokens.first, TOKENS);
#pragma unroll 1
  for (int index = threadIdx.x; index < tokens * TILE_OUTPUTS; index += 32 * WARPS)
    if (index % TILE_OUTPUTS < tile.outputs) store_output(p, tile, parts, index / TILE_OUTPUTS, index % TILE_OUTPUTS);
}
