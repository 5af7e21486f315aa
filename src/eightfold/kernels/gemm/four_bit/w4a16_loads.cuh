// How a warp of `w4a16_gemm.cu` brings its codes, scales and x.

#pragma once

#include "w4a16_layout.cuh"

// ---- The weight

// How far a thread's row `r` is from its first one in the same half of the weight.
INLINE int distance_of(int r) { return 8 * r % WARP_OUTPUTS; }

// A thread's rows of the codes, the scales or the zero points.
template <int ROW_BYTES>
class RowArray {
  const u8* first[HALVES];

 public:
  INLINE RowArray(const u8* array, const Arguments& p, const Tile& tile, int first_output) {
#pragma unroll
    for (int half = 0; half < HALVES; ++half)
      first[half] = keep_in_register(array + tile.weight_row(p, half, first_output) * ROW_BYTES);
  }

  INLINE const u8* at(int r, u32 byte) const { return first[8 * r / WARP_OUTPUTS] + byte + distance_of(r) * ROW_BYTES; }
};

// Rows past the tile's end are not loaded. Their sums are garbage, and are not stored.
struct RowPointers {
  RowArray<K / 2> codes;
  RowArray<GROUPS * SCALE_BYTES> scales;
  RowArray<GROUPS> zero_points;
  int remaining;

  INLINE RowPointers(const Arguments& p, const Tile& tile, int first_output)
      : codes(p.codes, p, tile, first_output), scales(p.scales, p, tile, first_output),
        zero_points(p.zero_points, p, tile, first_output), remaining(keep_in_register(tile.outputs - first_output)) {}

  INLINE bool exists(int r) const { return distance_of(r) < remaining; }
};

// A warp's ring. A stage holds one step as [row][run], with runs swapped about so that `ldmatrix` has no conflicts.
struct Ring {
  static constexpr int OCTET_BYTES = 8 * STEP / 2;  // of eight rows
  static constexpr int STAGE_BYTES = OWN_ROWS * OCTET_BYTES;
  static constexpr int BYTES = STAGES * STAGE_BYTES;

  u32 base, lane;

  INLINE u32 offset(u32 stage, u32 row, u32 run) const {
    return base + stage * STAGE_BYTES + 16 * (RUNS * row + (run ^ row / 2));
  }

  // Runs past K keep stale codes. Those decode to finite weights, and meet zeros in x.
  INLINE void request(const RowPointers& rows, u32 step, u32 stage) const {
    const u32 run = RUNS * step + lane % 4;
    const u32 target = offset(stage, lane / 4, lane % 4);
#pragma unroll
    for (int r = 0; r < OWN_ROWS; ++r)
      if (run < K / RUN && rows.exists(r)) copy_16_bytes(target + r * OCTET_BYTES, rows.codes.at(r, 16 * run));
    commit_copies();
  }

  INLINE void take(u32 (&codes)[OWN_ROWS][RUNS], u32 stage) const {
    wait_for_copies<STAGES - 1>();
    __syncwarp();
#pragma unroll
    for (int r = 0; r < OWN_ROWS; ++r) load_matrices(codes[r], offset(stage, lane % 8, lane / 8) + r * OCTET_BYTES);
    __syncwarp();
  }
};

// Scales go straight to registers, only a step before they are needed. So they must not come from memory then.
// The 4 * K_WARPS threads that have the same rows share out their sectors.
template <int ROW_BYTES>
INLINE void prefetch_rows(const RowArray<ROW_BYTES>& array, const RowPointers& rows, u32 first_sector) {
  constexpr int SECTOR = 32;
#pragma unroll 1
  for (u32 byte = SECTOR * first_sector; byte < ROW_BYTES; byte += SECTOR * 4 * K_WARPS)
#pragma unroll
    for (int r = 0; r < OWN_ROWS; ++r)
      if (rows.exists(r)) prefetch(array.at(r, byte));
}

// A row's four threads share the loading of a step's scales, and pass them round. Each loads one, for the run of
// its own number. With groups of 16 each loads two, for its own half of two runs.
constexpr int OWN_GROUPS = SPAN < RUN ? 2 : 1;

struct StoredGroups {
  u32 scales[OWN_ROWS][OWN_GROUPS] = {}, zero_points[OWN_ROWS][OWN_GROUPS] = {};

  INLINE void load(const RowPointers& rows, u32 step, u32 lane_in_row) {
#pragma unroll
    for (int i = 0; i < OWN_GROUPS; ++i) {
      const u32 run = SPAN < RUN ? lane_in_row % 2 * 2 + i : lane_in_row;
      const u32 half_of_run = SPAN < RUN ? lane_in_row / 2 : 0;
      const u32 in_step = (RUN * run / SPAN + half_of_run) * SPAN;
      const u32 column = STEP * step + in_step;
      const u32 group = (K % STEP ? min(column, u32(K - SPAN)) : column) / GROUP;
#pragma unroll
      for (int r = 0; r < OWN_ROWS; ++r) {
        if (!rows.exists(r)) continue;
        scales[r][i] = scale_bits(rows.scales.at(r, SCALE_BYTES * group));
        if (ZERO_POINTS) zero_points[r][i] = *rows.zero_points.at(r, group);
      }
    }
  }
};

// What the row's thread that loaded the group of this run has made of it.
INLINE u32 from_owner(const u32 (&own)[OWN_GROUPS], int run, int lane) {
  if (SPAN == STEP) return own[0];
  const int owner = SPAN < RUN ? (lane & ~1) + run / 2 : (lane & ~3) + run;
  return __shfl_sync(~0u, own[run % OWN_GROUPS], owner);
}

// ---- x

INLINE Pairs add(Pairs a, const Pairs& b) {
#pragma unroll
  for (int i = 0; i < 4; ++i) a.at[i] = fma_pairs(a.at[i], ONE, b.at[i]);
  return a;
}

// Returns `sum * norm`. The tensor cores add sum @ sum.T to `square_sums`, whose diagonal has the sums of squares.
INLINE Pairs apply_norm_weight(Pairs sum, const Pairs& norm, float (&square_sums)[4]) {
#pragma unroll
  for (int i = 0; i < 4; i += 2) multiply_add(square_sums, sum.at + i, sum.at + i, sum.at + i);
#pragma unroll
  for (int i = 0; i < 4; ++i) sum.at[i] = multiply_pairs(sum.at[i], norm.at[i]);
  return sum;
}

// One step of a thread's token in one octet.
struct StoredInput {
  Pairs x[OWN_RUNS] = {}, residual[OWN_RUNS] = {}, norm[OWN_RUNS] = {};

  // `x_row` is negative past the last token. No load is `__ldg`, which the compiler could move above the wait for
  // the kernel that writes x.
  INLINE void load(const Arguments& p, int x_row, u32 step, u32 lane) {
    if (x_row < 0) return;
    const u32 fold = lane / 16 % FOLDS;
    const u32 first = 4 * (RUNS * step + OWN_RUNS * fold) + lane % 4;
    const i64 start = i64(x_row) * X_WIDTH + first;
#pragma unroll
    for (int run = 0; run < OWN_RUNS; ++run) {
      const bool exists = K % STEP == 0 || first + 4 * run < X_WIDTH;
      x[run] = exists ? (p.x + start)[4 * run] : Pairs{};
      if (!NORM) continue;
      residual[run] = exists ? (p.residual + start)[4 * run] : Pairs{};
      norm[run] = exists ? (p.norm + first)[4 * run] : Pairs{};
    }
  }

  INLINE void finish(Pairs (&values)[OWN_RUNS], float (&square_sums)[4]) const {
#pragma unroll
    for (int run = 0; run < OWN_RUNS; ++run)
      values[run] = NORM ? apply_norm_weight(add(x[run], residual[run]), norm[run], square_sums) : x[run];
  }
};
