// The warps that fill the streaming GEMM's ring.

#include "sm90_stream_layout.cuh"

// With HALF_STEP, rows end in the middle of their last step, though `p.k` counts all of it. DEPTH is then 1, and the
// map's first axis is the whole row, so that TMA fills the rest with zeros. x gets zeros there too.
#if HALF_STEP
#define AT_STEP(operand) operand ", 0, 0"
#else
#define AT_STEP(operand) "0, 0, " operand
#endif
constexpr int STEP_UNIT = HALF_STEP ? STEP : 1;
static_assert(!HALF_STEP || (DEPTH == 1 && !NORM));

// ---- One warp loads the weights

INLINE void load_weights(u32 target, const TensorMap& map, int step, int group, u32 barrier) {
  asm volatile(
      "cp.async.bulk.tensor.5d.shared::cluster.global.mbarrier::complete_tx::bytes.L2::cache_hint"
      " [%0], [%1, {" AT_STEP("%2") ", 0, %3}], [%4], %5;"
      ::"r"(target), "l"(&map), "r"(step * STEP_UNIT), "r"(group), "r"(barrier),
      "l"(EVICT_FIRST) : "memory");
}

// A weight that the previous kernel may still be writing can only be prefetched into L2, which is never stale.
// Prefetching more than two stages gains nothing.
INLINE void prefetch_weights(const Arguments& p, const TensorMap& map, int lane) {
  Tile tile;
  find_tile(p, 0, lane, tile);
  const int step = tile.first_step + lane * DEPTH;
  if (lane < 2 && step < tile.stop_step)
    asm volatile("cp.async.bulk.prefetch.tensor.5d.L2.global [%0, {" AT_STEP("%1") ", 0, %2}];" ::"l"(&map),
                 "r"(step * STEP_UNIT), "r"(tile.column / 8));
}

INLINE void bring_weights(const Arguments& p, const TensorMap& map, u32 base, int lane) {
  if (!EXPERTS && !CONSTANT_WEIGHT) prefetch_weights(p, map, lane);
  if (!CONSTANT_WEIGHT) wait_for_earlier_kernels();
  Stage stage;
  Tile tile;
  for (int turn = 0; find_tile(p, turn, lane, tile); ++turn) {
    const int group = lane / DEPTH, row = tile.column + group / HALVES * 8 + group % HALVES * (p.n / 2);
    const float* scales = scales_of_row(p, tile.expert, row) + lane % DEPTH;
#pragma unroll 1
    for (int step = tile.first_step; step < tile.stop_step; step += DEPTH, stage.advance()) {
      const u32 full = base + FULL + 8 * stage.index;
      wait_barrier(base + EMPTY + 8 * stage.index, stage.parity ^ 1);
      if (lane == 0) {
        arrive_expecting(full, W_BYTES);
        load_weights(base + stage.w(), map, step, tile.expert * (p.n / 8) + tile.column / 8, full);
      }
      if (BLOCK_SCALES && lane < W_SCALES) copy_float(base + stage.w_scale(0, lane), scales + step);
      arrive_when_copied(full);
      // A whole ring requested at once would queue in memory, ahead of what the kernels before this one wait for.
      const bool more_to_fill = turn == 0 && step < tile.first_step + (STAGES - 1) * DEPTH;
      if (PAUSE_NS && more_to_fill) __nanosleep(PAUSE_NS);
    }
  }
  asm volatile("cp.async.wait_all;" ::: "memory");
}

// ---- The loaders bring x

// The norm's weight has left L2 since the last step, and the first loads of x would have to wait for it.
INLINE void prefetch_norm(const Arguments& p, int lane) {
  constexpr int LINE = 64;  // values
  for (int k = LINE * (32 * blockIdx.x + lane); k < p.k; k += LINE * 32 * gridDim.x)
    asm volatile("prefetch.global.L2 [%0];" ::"l"(p.norm + k));
}

// The map's box has just M rows, as TMA is slower to fill in rows that do not exist than to read real ones.
INLINE void bring_codes(const Arguments& p, const TensorMap& map, u32 base, int lane) {
  Stage stage;
  Tile tile;
  find_tile(p, 0, lane, tile);
  wait_for_earlier_kernels();
#pragma unroll 1
  for (int step = tile.first_step; step < tile.stop_step; step += DEPTH, stage.advance()) {
    const u32 full = base + FULL + 8 * stage.index;
    wait_barrier(base + EMPTY + 8 * stage.index, stage.parity ^ 1);
    if (lane == 0) {
      arrive_expecting(full, DEPTH * STEP * p.m);
#pragma unroll
      for (int i = 0; i < DEPTH; ++i) load_box(base + stage.x(i), map, (step + i) * STEP, 0, full);
    }
#pragma unroll
    for (int first = 0; first < TOKENS * DEPTH; first += 32) {
      const int token = (first + lane) / DEPTH, i = (first + lane) % DEPTH;
      const float* scale = p.x_scales + i64(token) * p.x_scale_row + i64(step + i) * p.x_scale_column;
      if (token < p.m) copy_float(base + stage.x_scale(i, token), scale);
    }
    arrive_when_copied(full);
  }
  asm volatile("cp.async.wait_all;" ::: "memory");
}

// Eight bfloat16 values from each half of a step, so that the lanes of one load read whole sectors.
struct Sixteen {
  u32 pairs[8];

  static INLINE Sixteen load(const u16* source, bool has_second_half = true) {
    const uint4 a = *reinterpret_cast<const uint4*>(source);
    const uint4 b = has_second_half ? *reinterpret_cast<const uint4*>(source + STEP / 2) : uint4{};
    return {a.x, a.y, a.z, a.w, b.x, b.y, b.z, b.w};
  }
  INLINE void store(u16* target) const {
    *reinterpret_cast<uint4*>(target) = {pairs[0], pairs[1], pairs[2], pairs[3]};
    *reinterpret_cast<uint4*>(target + STEP / 2) = {pairs[4], pairs[5], pairs[6], pairs[7]};
  }
};

struct Fetched {
  Sixteen x, residual, norm;
};

INLINE Fetched fetch(const Arguments& p, i64 row, int k, bool exists) {
  Fetched values = {};
  if (exists) values.x = Sixteen::load(p.x + row + k, !HALF_STEP || k < p.k - STEP);
  if (exists && NORM) values.residual = Sixteen::load(p.residual + row + k), values.norm = Sixteen::load(p.norm + k);
  return values;
}

INLINE float low_of(u32 pair) { return __uint_as_float(pair << 16); }
INLINE float high_of(u32 pair) { return __uint_as_float(pair & 0xFFFF0000); }

// Leaves x + residual in `residual`, and that times the norm's weight in `x`. Returns the step's sum of squares.
INLINE float add_and_weigh(Fetched& values) {
  float squares[2] = {};
#pragma unroll
  for (int i = 0; i < 8; ++i) {
    u32& sum = values.residual.pairs[i];
    asm("add.rn.bf16x2 %0, %0, %1;" : "+r"(sum) : "r"(values.x.pairs[i]));
    asm("mul.rn.bf16x2 %0, %1, %2;" : "=r"(values.x.pairs[i]) : "r"(sum), "r"(values.norm.pairs[i]));
    squares[0] += low_of(sum) * low_of(sum), squares[1] += high_of(sum) * high_of(sum);
  }
  float total = squares[0] + squares[1];
#pragma unroll
  for (int distance = 1; distance < 8; distance *= 2) total += __shfl_xor_sync(~0u, total, distance);
  return total;
}

// x = scale * (first + second / 16). The scale is a power of two, so this is exact down to 2^-13 of the step's
// largest value. It is infinite if that is not finite.
INLINE float cut_in_two(const Sixteen& x, u32 (&first)[4], u32 (&second)[4]) {
  u32 largest = x.pairs[0];
#pragma unroll
  for (int i = 1; i < 8; ++i) asm("max.NaN.xorsign.abs.bf16x2 %0, %0, %1;" : "+r"(largest) : "r"(x.pairs[i]));
  u32 exponent = max(max(largest & 0x7F800000, largest << 16 & 0x7F800000), 8u << 23);
#pragma unroll
  for (int distance = 1; distance < 8; distance *= 2) exponent = max(exponent, __shfl_xor_sync(~0u, exponent, distance));
  const float inverse = __uint_as_float(((254u + 7) << 23) - exponent);  // brings the largest to [128, 256)

  u16 codes[2][8];
#pragma unroll
  for (int i = 0; i < 8; ++i)
    asm("{ .reg .b32 value, rounded, sixteen;\n"
        "cvt.rn.f16x2.f32 value, %3, %2;\n"
        "cvt.rn.satfinite.e4m3x2.f16x2 %0, value;\n"
        "cvt.rn.f16x2.e4m3x2 rounded, %0;\n"
        "sub.f16x2 value, value, rounded;\n"
        "mov.b32 sixteen, 0x4C004C00;\n"
        "mul.f16x2 value, value, sixteen;\n"
        "cvt.rn.satfinite.e4m3x2.f16x2 %1, value; }"
        : "=h"(codes[0][i]), "=h"(codes[1][i]) : "f"(low_of(x.pairs[i]) * inverse), "f"(high_of(x.pairs[i]) * inverse));
#pragma unroll
  for (int i = 0; i < 4; ++i) {
    asm("mov.b32 %0, {%1, %2};" : "=r"(first[i]) : "h"(codes[0][2 * i]), "h"(codes[0][2 * i + 1]));
    asm("mov.b32 %0, {%1, %2};" : "=r"(second[i]) : "h"(codes[1][2 * i]), "h"(codes[1][2 * i + 1]));
  }
  return __uint_as_float(exponent) * 0x1p-7f;
}

INLINE void place(const Sixteen& x, float squares, const Stage& stage, int step, int token, int lane) {
  u32 terms[2][4];
  const float scale = cut_in_two(x, terms[0], terms[1]);
#pragma unroll
  for (int i = 0; i < 4; ++i) {
    const int term = i / 2, half = i % 2, column = 2 * token + term, k = half * STEP / 2 + 8 * (lane % 8);
    const u32 swizzled = column * STEP + (k ^ column % 8 * 16);  // as TMA would
    at<uint2>(stage.x(step) + swizzled) = {terms[term][2 * half], terms[term][2 * half + 1]};
  }
  if (lane % 8 == 0) at<float2>(stage.x_scale(step, 2 * token)) = {scale, squares};
}

// A warp takes one step of four tokens at a time, eight lanes to a token. With few tokens, warps take turns at steps.
// Each warp still passes through every stage: if it fell a whole ring behind, it would misread the parity.
//
// Steps are fetched in batches. A warp that needs one of its loads waits for all that it has started, as they share
// a scoreboard. So it takes a whole batch, then starts the next, and converts the first while the second is under way.
INLINE void bring_floats(const Arguments& p, u32 base, int loader, int lane) {
  Stage stage;
  Tile tile;
  for (int turn = 0; find_tile(p, turn, lane, tile); ++turn) {
    const int spread = TOKENS > 8 && tile.tokens > 8 ? 2 : TOKENS > 4 && tile.tokens > 4;  // log2 of warps to a step
    const int token = 4 * (loader & ((1 << spread) - 1)) + lane / 8;
    const int stride = LOADERS >> spread, k = 8 * (lane % 8);
    const bool live = token < tile.tokens;
    const u32 row_of_x = EXPERTS && live ? u32(read_route(p.order + tile.row + token, turn)) / u32(p.spread) : token;
    const i64 row = i64(row_of_x) * p.x_stride;
    int step = tile.first_step, next = step + (loader >> spread);
    const auto pass_stages_before_next = [&] {
#pragma unroll 1
      for (; step + DEPTH <= min(next, tile.stop_step); step += DEPTH, stage.advance()) {
        wait_barrier(base + EMPTY + 8 * stage.index, stage.parity ^ 1);
        __syncwarp();
        if (lane == 0) arrive(base + FULL + 8 * stage.index);
      }
    };
    constexpr int BATCH = 2;  // 4 is no faster
    Fetched fetched[BATCH];
    const auto fetch_batch = [&](int first) {
#pragma unroll
      for (int i = 0; i < BATCH; ++i)
        fetched[i] = fetch(p, row, (first + i * stride) * STEP + k, live && first + i * stride < tile.stop_step);
    };

    // Only a warp with something to fetch must wait. The test also keeps ptxas from waiting before the set-up.
    if (turn == 0 && __any_sync(~0u, live && next < tile.stop_step)) wait_for_earlier_kernels();
    fetch_batch(next);
    pass_stages_before_next();
#pragma unroll 1
    while (next < tile.stop_step) {
      Sixteen values[BATCH];
      float squares[BATCH];
#pragma unroll
      for (int i = 0; i < BATCH; ++i) {
        squares[i] = NORM ? add_and_weigh(fetched[i]) : 0;
        values[i] = fetched[i].x;
        if (const int own = next + i * stride; NORM && live && tile.column == 0 && own < tile.stop_step)
          fetched[i].residual.store(p.new_residual + row + own * STEP + k);
      }
      if (const int later = next + BATCH * stride; later < tile.stop_step) fetch_batch(later);
#pragma unroll
      for (int i = 0; i < BATCH && next < tile.stop_step; ++i) {
        wait_barrier(base + EMPTY + 8 * stage.index, stage.parity ^ 1);
        place(values[i], squares[i], stage, next - step, token, lane);
        next += stride;
        pass_stages_before_next();
      }
    }
  }
}
