// Multi-head latent attention (MLA) over the paged cache for Hopper, for any mix of prefill and decode.
//
// All heads share one key of 512 + 64 dimensions, whose first 512 are also the value. So even decode is bound by
// arithmetic with 128 heads, and shared memory holds just one tile of queries and two runs of keys.
//
//  - A tile's 64 x 512 sums are more than one warpgroup's registers hold, so each of two has half the dimensions.
//  - The first, the leader, also scores the keys. It hands the weights to the follower in the place of the keys'
//    rotary part, which is no longer needed.
//  - Softmax may subtract any number near a row's best score. That number seldom moves, so sums are seldom rescaled.
//  - The producer widens an e4m3 cache to float16 on its way in, so the multiplies are the same for both caches.
//
// Macros: those of the headers.

#include "sm90_attention.cuh"
#include "sm90_wgmma.cuh"
#include "sm90_mla_schedule.cuh"
#include "sm90_mla_producer.cuh"

namespace attention {

// What the follower needs to know of a thread's two rows, beside their weights.
struct alignas(16) Note {
  float decay[2], inverse[2];  // for earlier sums; after a tile's last run, for the result
};

// A warp has 16 rows. A thread has rows lane / 4 and that plus 8, and of every 8 columns the two at 2 * (lane % 4).
// So value i is in its row i / 2 % 2, and in the group of columns i / 4.
template <bool LEADS>
class Consumer {
  const u32 base;
  const int warp, lane;
  float scale, value_scale;

  float out[2][64], scores[KEYS / 2], best[2], total[2];
  u32 weights[KEYS / 16][4];
  Note note;
  Stage stage;
  u32 tile_parity = 0;

  INLINE void wait_for(u32 kind) const { wait_barrier(base + stage.barrier(kind), stage.parity()); }

  INLINE void arrive_as_warp(u32 barrier) const {
    __syncwarp();
    if (lane == 0) arrive(base + barrier);
  }

  static INLINE void meet_other_leaders() { asm volatile("bar.sync 1, 128;" ::: "memory"); }

  INLINE Note& shared_note() const {
    return shared_at<Note>(NOTES + stage.turn % 2 * 512 + 128 * warp + lane / 4 * 16);
  }

  INLINE uint4& shared_weights(int step) const {
    return shared_at<uint4>(stage.rows() + ROTARIES + 2048 * warp + 512 * step + 16 * lane);
  }

  INLINE Tile take_tile() {
    wait_barrier(base + TILE_FULL, tile_parity);
    tile_parity ^= 1;
    Tile tile = shared_at<Tile>(TILE);
    tile.runs = __shfl_sync(~0u, tile.runs, 0);  // so that the compiler keeps descriptors in uniform registers
    if (!LEADS) arrive_as_warp(TILE_EMPTY);
    return tile;
  }

  // ---- The leader alone

  INLINE void turn_queries_to_float16(int rows) const {
#pragma unroll 1
    for (int page = 0; PAGE * page < rows; ++page) {
#pragma unroll
      for (int i = 0; i < 9; ++i) {
        const u32 first = i < 8 ? page * PAGE_BYTES + 2048 * i : ROTARIES + page * ROTARY_PAGE_BYTES;
        uint4& piece = shared_at<uint4>(QUERIES + first + 512 * warp + 16 * lane);
        const uint4 old = piece;
        piece = {as_operands(old.x), as_operands(old.y), as_operands(old.z), as_operands(old.w)};
      }
    }
    fence_async_proxy();
    meet_other_leaders();
  }

  // Unused slots may hold NaN, and 0 x NaN is NaN.
  INLINE void clear_rest_of_page(int used) const {
#pragma unroll 1
    for (int key = used + warp / 2; key < PAGE * pages_for(used); key += 2)
      shared_at<uint4>(stage.rows() + key / 8 * GROUP_BYTES + (warp % 2 * 4 + lane / 8) * 1024 +
                       swizzled(key % 8, lane % 8)) = {};
    fence_async_proxy();
    meet_other_leaders();
  }

  INLINE void score() {
    const u32 queries = base + QUERIES, keys = base + stage.rows();
    const u64 query_latents = describe_rows(queries, GROUP_BYTES), latents = describe_rows(keys, GROUP_BYTES);
    open_multiplies();
#pragma unroll
    for (int i = 0; i < LATENT / 16; ++i) {
      const u32 step = (i / 4 * 1024 + i % 4 * 32) / 16;
      start_multiply(scores, query_latents + step, latents + step, i > 0);
    }
#pragma unroll
    for (int i = 0; i < ROTARY / 16; ++i)
      start_multiply(scores, describe_rows(queries + ROTARIES) + 2 * i, describe_rows(keys + ROTARIES) + 2 * i, true);
    close_multiplies();
    wait_for_sum<0>(scores);
  }

  INLINE void mask(const Tile& tile, int key) {
#pragma unroll
    for (int row = 0; row < 2; ++row) {
      const int position = u32(tile.row + 16 * warp + 8 * row + lane / 4) / HEADS + tile.shift;
      const int seen = min(position + 1, tile.end_key) - key - lane % 4 * 2;
#pragma unroll
      for (int i = 0; i < KEYS / 4; ++i)
        if (i / 2 * 8 + i % 2 >= seen) scores[i / 2 * 4 + 2 * row + i % 2] = minus_infinity();
    }
  }

  // Each row decides for itself. Rows past the tile's end hold anything, and must not change the others' bits.
  INLINE void follow_best_scores() {
#pragma unroll
    for (int row = 0; row < 2; ++row) {
      float chains[2] = {scores[2 * row], scores[2 * row + 1]};
#pragma unroll
      for (int i = 2; i < KEYS / 4; ++i) chains[i % 2] = fmaxf(chains[i % 2], scores[i / 2 * 4 + 2 * row + i % 2]);
      const float largest = largest_across<1, 2>(fmaxf(chains[0], chains[1])), fall = (best[row] - largest) * scale;
      const bool jumps = fall < -SLACK;
      note.decay[row] = jumps ? power_of_two(fall) : 1;
      best[row] = jumps ? largest : best[row];
      total[row] *= note.decay[row];
    }
  }

  INLINE void exponentiate() {
#pragma unroll
    for (int i = 0; i < KEYS / 4; ++i) {
      const float offset = -best[i % 2] * scale;
      const float low = power_of_two(fmaf(scores[2 * i], scale, offset));
      const float high = power_of_two(fmaf(scores[2 * i + 1], scale, offset));
      total[i % 2] += low + high;
      weights[i / 4][i % 4] = operand_pair(low, high);
    }
  }

  INLINE void hand_over(bool last) {
#pragma unroll
    for (int row = 0; last && row < 2; ++row) {
      total[row] = sum_across<1, 2>(total[row]);
      note.inverse[row] = value_scale * inverse_or_zero(total[row]);
    }
    meet_other_leaders();  // which have now read the rotary part
#pragma unroll
    for (int i = 0; i < KEYS / 16; ++i) shared_weights(i) = reinterpret_cast<const uint4&>(weights[i]);
    if (lane % 4 == 0) shared_note() = note;
    arrive_as_warp(stage.barrier(WEIGHED));
  }

  INLINE void lead(const Tile& tile, int key, bool last) {
    const int used = tile.end_key - key;
    wait_for(FULL);
    if (!FP8_CACHE && 0 < used && used < KEYS) clear_rest_of_page(used);
    score();
    if (last) arrive_as_warp(TILE_EMPTY);
    if (key + KEYS > min(int(u32(tile.row) / HEADS) + tile.shift + 1, tile.end_key)) mask(tile, key);
    follow_best_scores();
    exponentiate();
    hand_over(last);
  }

  // ---- The follower alone

  INLINE void follow() {
    wait_for(FULL);
    wait_for(WEIGHED);
    note = shared_note();
#pragma unroll
    for (int i = 0; i < KEYS / 16; ++i) reinterpret_cast<uint4&>(weights[i]) = shared_weights(i);
  }

  // ---- Both warpgroups

  INLINE void add_values() {
    if (__any_sync(~0u, note.decay[0] != 1 || note.decay[1] != 1)) {
#pragma unroll
      for (int i = 0; i < 128; ++i) out[i / 64][i % 64] *= note.decay[i / 2 % 2];
    }
    const u64 values = describe_transposed(base + stage.rows() + (LEADS ? 0 : GROUP_BYTES / 2), GROUP_BYTES);
    open_multiplies();
#pragma unroll
    for (int i = 0; i < 2 * KEYS / 16; ++i)
      start_multiply<true>(out[i % 2], weights[i / 2], values + (i / 2 * PAGE_BYTES + i % 2 * 2048) / 16, true);
    close_multiplies();
    wait_for_sum<0>(out[0]), pin(out[1]);
  }

  // Each warp sends 8 rows of 64 values at a time through shared memory, so that they leave in whole lines.
  INLINE void store(u8* first_row, int rows) const {
    const u32 own = OUT_ROWS + 1024 * (LEADS ? warp : 4 + warp);
    u8* const target = first_row + (16 * warp + lane / 8) * 2 * LATENT + (LEADS ? 0 : LATENT) + lane % 8 * 16;
#pragma unroll
    for (int round = 0; round < 8; ++round) {
      const int row = round / 4, line = round % 4;
#pragma unroll
      for (int half = 0; half < 2; ++half) {
        u32 pairs[4];
#pragma unroll
        for (int i = 0; i < 4; ++i) {
          const float* values = &out[line / 2][line % 2 * 32 + 16 * half + 4 * i + 2 * row];
          pairs[i] = round_pair(values[0] * note.inverse[row], values[1] * note.inverse[row]);
        }
        store_matrices(base + own + swizzled(lane % 8, 4 * half + lane / 8), pairs);
      }
      __syncwarp();
#pragma unroll
      for (int i = 0; i < 8; i += 4)
        if (16 * warp + 8 * row + i + lane / 8 < rows)
          *reinterpret_cast<uint4*>(target + (8 * row + i) * 2 * LATENT + 128 * line) =
              shared_at<uint4>(own + swizzled(i + lane / 8, lane % 8));
      __syncwarp();
    }
  }

  INLINE void finish(const Tile& tile, u8* result, const Parts& parts) const {
    if (16 * warp >= tile.rows) return;
    const bool whole = tile.slot == WHOLE;
    store((whole ? result : parts.values) + i64(whole ? tile.row : tile.slot * ROWS) * 2 * LATENT, tile.rows);
#pragma unroll
    for (int row = 0; row < 2; ++row)
      if (LEADS && !whole && lane % 4 == 0)
        parts.weights[tile.slot * ROWS + 16 * warp + 8 * row + lane / 4] = best[row] * scale + __log2f(total[row]);
  }

 public:
  INLINE Consumer(u32 base, int warp, int lane) : base(base), warp(warp), lane(lane) {}

  INLINE void run(float softmax_scale, const float* cache_scales, u8* result, const Parts& parts) {
    wait_for_earlier_kernels();
    scale = FP8_CACHE ? softmax_scale * __ldcg(cache_scales) : softmax_scale;
    value_scale = FP8_CACHE ? __ldcg(cache_scales + 1) : 1;
    for (Tile tile = take_tile(); tile.runs; tile = take_tile()) {
      if (LEADS && FP8_CACHE && BFLOAT16) turn_queries_to_float16(tile.rows);
      best[0] = best[1] = NO_SCORE, total[0] = total[1] = 0;
#pragma unroll
      for (int i = 0; i < 128; ++i) out[i / 64][i % 64] = 0;
#pragma unroll 1
      for (int run = 0; run < tile.runs; ++run, ++stage.turn) {
        if constexpr (LEADS)
          lead(tile, tile.key + run * KEYS, run + 1 == tile.runs);
        else
          follow();
        add_values();
        arrive_as_warp(stage.barrier(EMPTY));
      }
      finish(tile, result, parts);
    }
  }
};

extern "C" __global__ void __launch_bounds__(384, 1)
sm90_mla(const __grid_constant__ TensorMap q_rotary_map, const __grid_constant__ TensorMap q_latent_map,
            const __grid_constant__ TensorMap rotary_map, const __grid_constant__ TensorMap latent_map,
            const u8* rotaries, const u8* latents, const float* cache_scales, const int* query_start,
            const int* lengths, const int* page_start, const int* pages, i64 sequences, float scale, u8* result,
            Part* part_list, u8* part_values, float* part_weights, u32* tickets) {
  const u32 base = __cvta_generic_to_shared(shared);
  const int warp = __shfl_sync(~0u, threadIdx.x / 32, 0), lane = threadIdx.x % 32;

  let_next_kernel_start();
  if (threadIdx.x == 0) {
    prefetch_map(q_rotary_map), prefetch_map(q_latent_map);
    if (!FP8_CACHE) prefetch_map(rotary_map), prefetch_map(latent_map);
    for (Stage stage; stage.turn < 2; ++stage.turn) {
      init_barrier(base + stage.barrier(FULL), 4);
      init_barrier(base + stage.barrier(WEIGHED), 4);
      init_barrier(base + stage.barrier(EMPTY), 8);
    }
    init_barrier(base + TILE_FULL, 4), init_barrier(base + TILE_EMPTY, 8);
    fence_async_proxy();
  }
  __syncthreads();

  const Parts parts{part_values, part_weights};
  if (warp < 4) {
    asm volatile("setmaxnreg.dec.sync.aligned.u32 120;");
    Producer({q_rotary_map, q_latent_map}, {rotary_map, latent_map}, {rotaries, latents}, base, warp, lane)
        .run({query_start, lengths, page_start, pages, int(sequences)}, part_list, tickets);
  } else if (warp < 8) {
    asm volatile("setmaxnreg.inc.sync.aligned.u32 208;");
    Consumer<true>(base, warp - 4, lane).run(scale, cache_scales, result, parts);
  } else {
    asm volatile("setmaxnreg.inc.sync.aligned.u32 176;");
    Consumer<false>(base, warp - 8, lane).run(scale, cache_scales, result, parts);
  }
}

}  // namespace attention
