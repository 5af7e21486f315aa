// How a tile's totals leave Hopper's GEMM.
//
// A warp has 16 rows. A thread has rows lane / 4 and that plus 8, and of every 8 columns the two at
// 2 * (lane % 4). So value i is in its row i / 2 % 2, and in the group of columns i / 4.

#pragma once
#include "activation.cuh"
#include "sm90_gemm_layout.cuh"

using Totals = float[TILE_N / 2];

// A warp's rows. `first` counts from the tile's top. Lane l holds `out` and `weight` for row l % 16.
struct Rows {
  int first, out;
  float weight;

  INLINE Rows(const Arguments& p, const Tile& tile, int first, int lane)
      : first(first), out(row_of_out(p, tile, first + lane % 16)),
        weight(EXPERTS && p.row_weights ? p.row_weights[out] : 1) {}

  INLINE u32 staged(int row) const { return OUT_TILE + (first + row) * OUT_ROW_BYTES; }
  INLINE bool has(const Tile& tile, int row) const { return tile.row + first + row < tile.stop; }
};

// What the stages leave out: scales that are one for each column, the bias, and the rows' weights.
INLINE void finish_totals(Totals& totals, const Arguments& p, const Tile& tile, const Rows& rows, int lane) {
  if (!SEGMENT || BIAS) {
    // A warp reads each column's scale and bias once, and shuffles them between its lanes.
    constexpr int OWN = (TILE_N + 31) / 32;
    float scales[OWN], biases[OWN];
#pragma unroll
    for (int i = 0; i < OWN; ++i) {
      const int column = min(row_of_w(p, tile, 32 * i) + lane, p.n - 1);
      if (!SEGMENT) scales[i] = p.w_scales[i64(tile.expert) * p.n + column];
      if (BIAS) biases[i] = widen(p.bias[column]);
    }
#pragma unroll
    for (int i = 0; i < TILE_N / 4; ++i) {
      const int holder = i % 8 / 2 * 8 + lane % 4 * 2 + i % 2;
      const float scale = SEGMENT ? 1 : __shfl_sync(~0u, scales[i / 8], holder);
      const float bias = BIAS ? __shfl_sync(~0u, biases[i / 8], holder) : 0;
#pragma unroll
      for (int row = 0; row < 2; ++row) {
        float& total = totals[i / 2 * 4 + 2 * row + i % 2];
        total = total * scale + bias;
      }
    }
  }
  if (EXPERTS && p.row_weights) {
    const float weights[2] = {__shfl_sync(~0u, rows.weight, lane / 4), __shfl_sync(~0u, rows.weight, 8 + lane / 4)};
#pragma unroll
    for (int i = 0; i < TILE_N / 2; ++i) totals[i] *= weights[i / 2 % 2];
  }
}

// Rounds 16 columns. Lane l gives the address of row l % 16 of their left (l < 16) or right half.
INLINE void stage_columns(const Totals& totals, int column, u32 target) {
  u32 pairs[4];
#pragma unroll
  for (int i = 0; i < 4; ++i) pairs[i] = round_pair(totals[column / 2 + 2 * i], totals[column / 2 + 2 * i + 1]);
  store_matrices(address_of(target), pairs);
}

// ---- One weight: boxes of 64 rows by STORE_WIDTH, each under the swizzle that is as wide as its rows

INLINE void fill_outbox(const Totals& totals, Outbox& outbox, int warp, int lane) {
  const u32 row = 2 * STORE_WIDTH * (16 * warp + lane % 16), swizzle = row / 128 % (STORE_WIDTH / 8) * 16;
  outbox.wait_until_empty();
#pragma unroll
  for (int column = 0; column < TILE_N; column += 16) {
    const int within = column % STORE_WIDTH;
    stage_columns(totals, column, outbox.box(column - within) + ((row + lane / 16 * 16) ^ swizzle ^ 2 * within));
  }
  __syncwarp();
  if (lane == 0) arrive(outbox.full());
  outbox.parity ^= 1;
}

// A dedicated thread stores the boxes, spread over the first part of the next tile. All blocks finish together, and
// stores in one burst would hold up the loads behind them for longer than the ring lasts.
INLINE void send_outboxes(const Arguments& p) {
  const u32 pause = p.depth() * STORE_WIDTH / 2;  // nanoseconds; together a third of a tile's time
  Outbox outboxes[CONSUMERS];
  Tiles tiles;
  Tile next;
  for (bool more = tiles.next(p, next); more;) {
    const Tile tile = next;
    more = tiles.next(p, next);
#pragma unroll
    for (int consumer = 0; consumer < CONSUMERS; ++consumer) {
      if (!tile.has_rows_for(consumer)) continue;
      Outbox& outbox = outboxes[consumer];
      outbox.index = consumer;
      outbox.sleep_until_full();
      fence_async_proxy();
      for (int column = 0; column < TILE_N; column += STORE_WIDTH) {
        store_box(p.out_map, tile.column + column, tile.row + 64 * consumer, address_of(outbox.box(column)));
        commit_stores();
        if (more && p.depth() > 2 * TURN) __nanosleep(pause);
      }
      if (!more) continue;
      wait_until_stores_have_read();
      arrive(outbox.empty());
      outbox.parity ^= 1;
    }
  }
  wait_until_stores_have_read();
}

// ---- Experts: each warp sends its rows one by one, as they lie far apart

INLINE void send_rows(const Totals& totals, const Arguments& p, const Tile& tile, const Rows& rows, int lane) {
  wait_until_stores_have_read();
  __syncwarp();
#pragma unroll
  for (int column = 0; column < TILE_N; column += 16)
    stage_columns(totals, column, rows.staged(lane % 16) + 2 * column + lane / 16 * 16);
  fence_async_proxy();
  __syncwarp();
  if (lane < 16 && rows.has(tile, lane))
    store_bytes(p.out + 2 * (i64(rows.out) * p.n + tile.column), address_of(rows.staged(lane)),
                2 * min(TILE_N, p.n - tile.column));
  commit_stores();
}

// ---- Gated: activation(gate) * up, quantized, and rounded wherever separate kernels would round it

INLINE float2 rounded(float low, float high) {
  const u32 pair = round_pair(low, high);
  if (BFLOAT16) return {__uint_as_float(pair << 16), __uint_as_float(pair & 0xFFFF0000)};
  return {widen(pair), widen(pair >> 16)};
}

// A row of the tile makes one group of 128 codes, all within four neighbouring lanes.
INLINE void store_gated(const Totals& totals, const Arguments& p, const Tile& tile, const Rows& rows, int lane) {
  constexpr int PAIRS = TILE_N / 16;  // pairs of values that a thread has in one row
  const int groups = u32(p.n + TILE_N - 1) / TILE_N;
  const int columns = SHORT_GROUP ? (p.n - tile.column) / 2 : TILE_N / 2;  // of the result, from this tile's first on
  float2 values[2][PAIRS];
  float largest[2] = {};
#pragma unroll
  for (int i = 0; i < 2 * PAIRS; ++i) {
    const float2 gate = rounded(totals[2 * i], totals[2 * i + 1]);
    const float2 up = rounded(totals[TILE_N / 4 + 2 * i], totals[TILE_N / 4 + 2 * i + 1]);
    const bool exists = i / 2 * 8 < columns;
    const float2 value = exists ? rounded(gated(gate.x, up.x), gated(gate.y, up.y)) : float2{};
    values[i % 2][i / 2] = value;
    largest[i % 2] = larger_or_nan(largest[i % 2], larger_or_nan(fabsf(value.x), fabsf(value.y)));
  }
#pragma unroll
  for (int half = 0; half < 2; ++half) {
    const int row = 8 * half + lane / 4, out = __shfl_sync(~0u, rows.out, row);
    for (int other = 1; other < 4; other *= 2)
      largest[half] = larger_or_nan(largest[half], __shfl_xor_sync(~0u, largest[half], other));
    const float scale = group_scale(largest[half]), inverse = 1 / scale;
    if (lane % 4 == 0 && rows.has(tile, row)) p.out_scales[i64(out) * groups + tile.column / TILE_N] = scale;
#pragma unroll
    for (int i = 0; i < PAIRS; ++i)
      shared_at<u16>(rows.staged(row))[4 * i + lane % 4] =
          encode_pair(values[half][i].x * inverse, values[half][i].y * inverse);
  }
  __syncwarp();
#pragma unroll
  for (int row = lane / 8; row < 16 + lane / 8; row += 4) {
    const i64 out = __shfl_sync(~0u, rows.out, row);
    const uint4 codes = shared_at<uint4>(rows.staged(row))[lane % 8];
    if (rows.has(tile, row) && lane % 8 * 16 < columns)
      reinterpret_cast<uint4*>(p.out + out * (p.n / 2) + tile.column / 2)[lane % 8] = codes;
  }
  __syncwarp();
}
