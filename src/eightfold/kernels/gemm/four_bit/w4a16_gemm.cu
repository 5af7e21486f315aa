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
//  - Scales multiply the weights, two at a time. The global scale waits for the sum, which keeps its precision.
//
// With NORM, x is (x + residual) * norm. The RMS is a factor on a whole row of the result, so it waits too.
// With GATED, half of a warp's rows are from each half of the weight, and the result is ACTIVATION(gate) * up.
// With GROUPED, `order` lists the M output rows by expert, and output row m takes row m / spread of x.
// With EARLY_ROUTES, `order` and `starts` were final before this launch began, so the ring fills early too.
//
// Other macros: TOKENS (4 or 8n); WARPS; STAGES (of a ring); BLOCKS_PER_SM; SHARED_BYTES; ZERO_POINTS; CONSTANT_WEIGHT.
// K is a multiple of 32, and of GROUP.

#include "activation.cuh"
#include "token_tiles.cuh"
#include "w4a16_decode.cuh"
#include "w4a16_instructions.cuh"

constexpr int STEP = 128;
constexpr int RUNS = STEP / RUN;
constexpr int OWN_ROWS = WARP_ROWS / 8;  // a thread has row `lane / 4`, and every eighth after it
constexpr int STAGE_BYTES = WARP_ROWS * STEP / 2;
constexpr int FOLDS = TOKENS == 4 ? 2 : 1;
constexpr int OWN_RUNS = RUNS / FOLDS;  // of x, in a step
constexpr int COLUMNS = FOLDS * TOKENS;
constexpr int TOKEN_TILES = COLUMNS / 8;
constexpr int K_WARPS = WARPS / ROW_WARPS;
constexpr int HALVES = GATED ? 2 : 1;
constexpr int WARP_OUTPUTS = WARP_ROWS / HALVES;
constexpr int TILE_OUTPUTS = ROW_WARPS * WARP_OUTPUTS;

// Once the rings are empty, shared memory holds the warps' sums, and with NORM their sums of squares.
struct Parts {
  float sums[K_WARPS][COLUMNS][ROW_WARPS * WARP_ROWS + 4];  // padded against bank conflicts
  float squares[K_WARPS][COLUMNS];
  int out_rows[COLUMNS];  // negative past the last token
};
static_assert(sizeof(Parts) <= SHARED_BYTES && TABLE_BYTES + WARPS * STAGES * STAGE_BYTES <= SHARED_BYTES);

INLINE float widen(u16 bits) { return BFLOAT16 ? from_bfloat16(bits) : from_float16(bits); }
INLINE float rounded(float value) { return widen(narrow(value)); }

// ---- The weight

// One expert's weight, or the only one.
struct Weight {
  const uint4* codes;
  const u8* scales;
  const u8* zero_points;
  u32 k;
};

// A warp's ring. A stage holds one step as [row][run], with runs swapped about so that `ldmatrix` has no conflicts.
struct Ring {
  u32 base, lane;

  static constexpr int OCTET_BYTES = 8 * STEP / 2;  // of eight rows

  INLINE u32 offset(int stage, u32 row, u32 run) const {
    return base + stage * STAGE_BYTES + 16 * (RUNS * row + (run ^ row / 2));
  }

  // Runs past K keep stale codes. Those decode to finite weights, and meet zeros in x.
  INLINE void request(const Weight& weight, const u32 (&rows)[OWN_ROWS], int step, int stage) const {
    const u32 run = RUNS * step + lane % 4;
    const u32 target = offset(stage, lane / 4, lane % 4);
    if (run < weight.k / RUN) {
#pragma unroll
      for (int r = 0; r < OWN_ROWS; ++r)
        copy_16_bytes(target + r * OCTET_BYTES, offset_by(weight.codes + run, rows[r], weight.k / 2));
    }
    commit_copies();
  }

  INLINE void take(u32 (&codes)[OWN_ROWS][RUNS], int stage) const {
    wait_for_copies<STAGES - 1>();
    __syncwarp();
#pragma unroll
    for (int r = 0; r < OWN_ROWS; ++r) load_matrices(codes[r], offset(stage, lane % 8, lane / 8) + r * OCTET_BYTES);
    __syncwarp();
  }
};

// Scales go straight to registers, only a step before they are needed. So they must not come from memory then.
INLINE void prefetch_row(const u8* grid, u32 row, int row_bytes, int first_sector) {
  constexpr int SECTOR = 32;
#pragma unroll 1
  for (int byte = SECTOR * first_sector; byte < row_bytes; byte += SECTOR * 4 * K_WARPS)
    prefetch(grid + (row * row_bytes + byte));
}

// A row's four threads share the loading of a step's scales, and pass them round. Each loads one, for the run of
// its own number. With groups of 16 each loads two, for its own half of two runs.
constexpr int OWN_GROUPS = SPAN < RUN ? 2 : 1;

struct StoredGroups {
  u32 scales[OWN_ROWS][OWN_GROUPS], zero_points[OWN_ROWS][OWN_GROUPS];

  INLINE void load(const Weight& weight, const u32 (&rows)[OWN_ROWS], u32 step, u32 quarter) {
#pragma unroll
    for (int i = 0; i < OWN_GROUPS; ++i) {
      const u32 in_step = SPAN < RUN ? RUN * (quarter % 2 * 2 + i) + quarter / 2 * SPAN : RUN * quarter / SPAN * SPAN;
      const u32 group = min(STEP * step + in_step, weight.k - SPAN) / GROUP;
#pragma unroll
      for (int r = 0; r < OWN_ROWS; ++r) {
        const u32 groups = weight.k / GROUP;
        scales[r][i] = scale_bits(offset_by(weight.scales + SCALE_BYTES * group, rows[r], SCALE_BYTES * groups));
        zero_points[r][i] = ZERO_POINTS ? *offset_by(weight.zero_points + group, rows[r], groups) : SYMMETRIC_ZERO_POINT;
      }
    }
  }
};

INLINE Group group_of_run(const Group (&own)[OWN_GROUPS], int run, int lane) {
  if (SPAN == STEP) return own[0];
  const int owner = SPAN < RUN ? (lane & ~1) + run / 2 : (lane & ~3) + run;
  const Group& offered = own[run % OWN_GROUPS];
  return {u32(__shfl_sync(~0u, offered.scale, owner)),
          ZERO_POINTS ? u32(__shfl_sync(~0u, offered.minus_zero_point, owner)) : offered.minus_zero_point};
}

// ---- x

struct alignas(16) Pairs {
  u32 at[4];
};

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
  for (int i = 0; i < 4; ++i) sum.at[i] = multiply_pairs(sum.at[i], norm.at[i]);
  return sum;
}

// One step of a thread's token in one tile of eight.
struct StoredInput {
  Pairs x[OWN_RUNS] = {}, residual[OWN_RUNS] = {}, norm[OWN_RUNS] = {};

  // `row` is where the token starts, or negative past the last token. It and `width` count `Pairs`.
  // No load is `__ldg`, which the compiler could move above the wait for the kernel that writes x.
  INLINE void load(const Pairs* xs, const Pairs* residuals, const Pairs* norms, i64 row, u32 width, u32 step, u32 lane) {
    if (row < 0 || 4 * RUNS * step >= width) return;
    const u32 fold = lane / 16 % FOLDS;
    const u32 first = 4 * (RUNS * step + OWN_RUNS * fold) + lane % 4;
    xs += row + first;
    residuals += row + first;
    norms += first;
#pragma unroll
    for (int run = 0; run < OWN_RUNS; ++run) {
      const bool exists = SPAN == STEP || first + 4 * run < width;  // K is a multiple of SPAN
      x[run] = exists ? xs[4 * run] : Pairs{};
      if (!NORM) continue;
      residual[run] = exists ? residuals[4 * run] : Pairs{};
      norm[run] = exists ? norms[4 * run] : Pairs{};
    }
  }

  INLINE void finish(Pairs (&values)[OWN_RUNS], float (&gram)[4]) const {
#pragma unroll
    for (int run = 0; run < OWN_RUNS; ++run)
      values[run] = NORM ? weigh(add(x[run], residual[run]), norm[run], gram) : x[run];
  }
};

// ---- Multiplying

// Adds one step of 16 weight rows, of which this thread has two.
INLINE void multiply_step(float (&sums)[TOKEN_TILES][FOLDS][4], const u32 (*codes)[RUNS], const Group (*own_groups)[OWN_GROUPS],
                          const Pairs (&values)[TOKEN_TILES][OWN_RUNS], int lane) {
  Group groups[2];
#pragma unroll
  for (int run = 0; run < RUNS; ++run) {
    u32 weights[2][4];
#pragma unroll
    for (int r = 0; r < 2; ++r) {
      if (RUN * run % SPAN == 0) groups[r] = group_of_run(own_groups[r], run, lane);
#pragma unroll
      for (int byte = 0; byte < 4; ++byte) weights[r][byte] = decode(shared, codes[r][run], byte, groups[r]);
    }
#pragma unroll
    for (int pair = 0; pair < 4; pair += 2)
#pragma unroll
      for (int t = 0; t < TOKEN_TILES; ++t)
        multiply_add(sums[t][run / OWN_RUNS], weights[0] + pair, weights[1] + pair, values[t][run % OWN_RUNS].at + pair);
  }
}

extern "C" __global__ void __launch_bounds__(32 * WARPS, BLOCKS_PER_SM)
w4a16_gemm(const Pairs* x, const uint4* codes, const u8* scales, const u8* zero_points, const float* global_scales,
           const u16* bias, const int* order, const int* starts, const float* row_weights, const Pairs* residual,
           const Pairs* norm, Pairs* new_residual, u16* out, i64 m, i64 n, i64 k, i64 experts, i64 spread,
           i64 row_tiles, float eps) {
  const int lane = threadIdx.x % 32;
  const int line = lane / 4;
  const int quarter = lane % 4;
  const int warp = threadIdx.x / 32;
  const int k_warp = warp % K_WARPS;
  const int row_warp = warp / K_WARPS;

  // The kernel after a grouped GEMM may count on final routes, so it must not start before this wait is over.
  const bool starts_early = CONSTANT_WEIGHT && (!GROUPED || EARLY_ROUTES);
  if (!starts_early) wait_for_earlier_kernels();
  if (!LATE_START) let_next_kernel_start();

  // Neighbouring blocks have the same rows and other tokens, so that they share the weight in L2.
  const u32 token_tiles = gridDim.x / u32(row_tiles);
  const int token_tile = blockIdx.x % token_tiles;
  const int first_token = token_tile * TOKENS;
  const Tokens tokens = GROUPED ? find_tile(order, starts, experts, token_tile) : Tokens{nullptr, 0, first_token, int(m)};
  if (tokens.first == tokens.stop) {
    if (blockIdx.x == 0) wait_for_earlier_kernels();  // even with no rows at all, this kernel must not end before them
    return;
  }

  int out_rows[TOKEN_TILES];
#pragma unroll
  for (int t = 0; t < TOKEN_TILES; ++t) out_rows[t] = tokens[(8 * t + line) % TOKENS];

  const u32 outputs = n / HALVES;
  const u32 row_tile = blockIdx.x / token_tiles;
  const u32 least_outputs = outputs / u32(row_tiles);
  const u32 longer_tiles = outputs % u32(row_tiles);
  const int first_output = row_tile * least_outputs + min(row_tile, longer_tiles);
  const int tile_outputs = least_outputs + (row_tile < longer_tiles);

  const i64 first_row = tokens.expert * n;
  const int groups = u32(k) / GROUP;
  const Weight weight{codes + first_row * (k / RUN), scales + first_row * groups * SCALE_BYTES,
                      ZERO_POINTS ? zero_points + first_row * groups : nullptr, u32(k)};
  // Rows past the tile's end repeat its last one, and are not stored.
  u32 rows[OWN_ROWS];
#pragma unroll
  for (int r = 0; r < OWN_ROWS; ++r) {
    const int half = 8 * r / WARP_OUTPUTS;
    const int in_tile = row_warp * WARP_OUTPUTS + 8 * r % WARP_OUTPUTS + line;
    rows[r] = half * outputs + first_output + min(in_tile, tile_outputs - 1);
  }

  const Ring ring{u32(TABLE_BYTES + warp * STAGES * STAGE_BYTES), u32(lane)};
  StoredGroups next_groups;
  next_groups.load(weight, rows, k_warp, quarter);
  ring.request(weight, rows, k_warp, 0);
#pragma unroll
  for (const u32 row : rows) {
    prefetch_row(weight.scales, row, groups * SCALE_BYTES, 4 * k_warp + quarter);
    if (ZERO_POINTS) prefetch_row(weight.zero_points, row, groups, 4 * k_warp + quarter);
  }
#pragma unroll
  for (int stage = 1; stage < STAGES; ++stage) ring.request(weight, rows, k_warp + stage * K_WARPS, stage);

  const int x_width = k / 8;  // in units of `Pairs`
  // The norm's weight has left L2 since the last step.
  if (const int place = 32 * WARPS * blockIdx.x + threadIdx.x; NORM && place < x_width) prefetch(norm + place);
  if (bias && threadIdx.x < HALVES * TILE_OUTPUTS)
    prefetch(bias + first_row + threadIdx.x % HALVES * outputs + first_output + min(int(threadIdx.x / HALVES), tile_outputs - 1));
  i64 x_rows[TOKEN_TILES];
#pragma unroll
  for (int t = 0; t < TOKEN_TILES; ++t)
    x_rows[t] = out_rows[t] < 0 ? -1 : i64(GROUPED ? out_rows[t] / int(spread) : out_rows[t]) * x_width;
  if (!INTEGER) fill_table(shared);
  if (starts_early) wait_for_earlier_kernels();
  StoredInput next_inputs[TOKEN_TILES];
#pragma unroll
  for (int t = 0; t < TOKEN_TILES; ++t) next_inputs[t].load(x, residual, norm, x_rows[t], x_width, k_warp, lane);

  if (!INTEGER) __syncthreads();
  float sums[OWN_ROWS / 2][TOKEN_TILES][FOLDS][4] = {};
  float grams[TOKEN_TILES][4] = {};
#pragma unroll 1
  for (int step = k_warp, stage = 0; step * STEP < k; step += K_WARPS, stage = (stage + 1) % STAGES) {
    if (LATE_START && (step + (STAGES + 1) * K_WARPS) * STEP >= k) let_next_kernel_start();
    u32 step_codes[OWN_ROWS][RUNS];
    ring.take(step_codes, stage);
    ring.request(weight, rows, step + STAGES * K_WARPS, stage);

    Group own_groups[OWN_ROWS][OWN_GROUPS];
#pragma unroll
    for (int r = 0; r < OWN_ROWS; ++r)
#pragma unroll
      for (int i = 0; i < OWN_GROUPS; ++i)
        own_groups[r][i] = make_group(next_groups.scales[r][i], next_groups.zero_points[r][i]);
    Pairs values[TOKEN_TILES][OWN_RUNS];
#pragma unroll
    for (int t = 0; t < TOKEN_TILES; ++t) next_inputs[t].finish(values[t], grams[t]);

    next_groups.load(weight, rows, step + K_WARPS, quarter);
#pragma unroll
    for (int t = 0; t < TOKEN_TILES; ++t)
      next_inputs[t].load(x, residual, norm, x_rows[t], x_width, step + K_WARPS, lane);
    __syncwarp();  // or the compiler would put those loads off until their values are needed

#pragma unroll
    for (int r = 0; r < OWN_ROWS; r += 2) multiply_step(sums[r / 2], step_codes + r, own_groups + r, values, lane);
  }

  __syncthreads();
  Parts& parts = *reinterpret_cast<Parts*>(shared);
#pragma unroll
  for (int t = 0; t < TOKEN_TILES; ++t) {
#pragma unroll
    for (int r = 0; r < OWN_ROWS; ++r)
#pragma unroll
      for (int i = 0; i < 2; ++i) {
        const auto& folds = sums[r / 2][t];
        const float sum = quarter < 2 ? folds[0][r % 2 * 2 + i] : folds[FOLDS - 1][r % 2 * 2 + i];
        parts.sums[k_warp][8 * t + 2 * quarter + i][row_warp * WARP_ROWS + 8 * r + line] = sum;
      }
    if (warp == 0 && quarter == 0) parts.out_rows[8 * t + line] = out_rows[t];
    const bool has_diagonal = line / 2 == quarter;
    if (NORM && row_warp == 0 && has_diagonal) parts.squares[k_warp][8 * t + line] = line % 2 ? grams[t][1] : grams[t][0];
  }
  __syncthreads();

  // With NORM there is one tile of tokens, and the blocks share out its new residual. Their last threads do that,
  // as those have the fewest outputs.
  if (NORM)
#pragma unroll 1
    for (int place = (32 * WARPS - 1 - threadIdx.x) * gridDim.x + blockIdx.x; place < m * x_width; place += 32 * WARPS * gridDim.x)
      new_residual[place] = add(x[place], residual[place]);

#pragma unroll 1
  for (int index = threadIdx.x; index < TOKENS * TILE_OUTPUTS; index += 32 * WARPS) {
    const int place = index / TILE_OUTPUTS;
    const int in_tile = index % TILE_OUTPUTS;
    const int token = parts.out_rows[place];
    if (token < 0) return;
    if (in_tile >= tile_outputs) continue;
    float squares = 0;
#pragma unroll
    for (int part = 0; NORM && part < FOLDS * K_WARPS; ++part)
      squares += parts.squares[part / FOLDS][part % FOLDS * TOKENS + place];
    float values[HALVES];
#pragma unroll
    for (int half = 0; half < HALVES; ++half) {
      const i64 row = first_row + half * outputs + first_output + in_tile;
      const int column = in_tile / WARP_OUTPUTS * WARP_ROWS + half * WARP_OUTPUTS + in_tile % WARP_OUTPUTS;
      float total = 0;
#pragma unroll
      for (int part = 0; part < FOLDS * K_WARPS; ++part)
        total += parts.sums[part / FOLDS][part % FOLDS * TOKENS + place][column];
      if (NORM) total *= rsqrtf(squares / k + eps);
      if (global_scales) total *= global_scales[row];
      if (bias) total += widen(bias[row]);
      values[half] = row_weights ? total * row_weights[token] : total;
    }
    const float result = GATED ? gated(rounded(values[0]), rounded(values[HALVES - 1])) : values[0];
    out[i64(token) * outputs + first_output + in_tile] = narrow(result);
  }
}
