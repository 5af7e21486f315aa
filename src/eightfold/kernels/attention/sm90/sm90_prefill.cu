// Causal attention over the paged cache for Hopper, for sequences with more than one query.
//
// A tile is 128 (token, head) pairs that share a KV head. Blocks are persistent, and draw tiles from a counter,
// longest first. One producer warp fills a ring with 128 keys, their values, the next 128 keys, and so on, and
// runs ahead into the next tile. Two consumer warpgroups take 64 rows each.
//
//  - Exponentials cost half as much time as the multiplies, so they must run beside them. A consumer starts the
//    scores of one run of keys together with the values of the run before, and the two consumers take turns.
//  - That pipeline does not drain between tiles: a tile's first scores go with the last values of the one before.
//  - Queries and weights are multiplied from registers, which leaves shared memory's bandwidth to the cache.
//  - Keys go from last to first, and only runs that cross the diagonal, or a chunk's or window's start, are masked.
//  - Softmax may subtract any number near a row's best score. That number seldom moves, so sums are seldom rescaled.
//  - Pages of an e4m3 cache land in the ring too. The producer's three other warps widen them to float16 in place.
//
// With heads of 256, the sums take half of a consumer's registers. So runs have 64 keys, and the queries stay in shared
// memory. The producer then starts on the next tile only when this one's last scores are done.
//
// Macros: KEYS (in a run); SLOTS (in the ring); and those of sm90_pages.cuh.

#include "sm90_pages.cuh"
#include "sm90_wgmma.cuh"

namespace attention {

constexpr int ROWS = 128, TOKENS = ROWS / SHARE;
constexpr bool WIDE = SIZE > 128;
// One multiply yields this many of a head's columns, and they are stored together.
constexpr int COLUMNS = WIDE ? 128 : SIZE, PARTS = SIZE / COLUMNS;
constexpr int CONSUMER_WARPS = 8, WIDENERS = FP8_CACHE ? 3 : 0;
constexpr int KEYS_IN_L2 = (20 << 20) / (FP8_CACHE ? 2 : 4) / SIZE;  // with values; each half of L2 has a copy

struct Tile {
  int token, tokens, kv_head;
  int position, length;  // the position of the tile's first token, and its sequence's length
  int last_key, runs;    // where its last run of keys starts, and how many runs it has; 0 runs marks the end of work
  float key_scale;       // of an e4m3 cache
};

// Shared memory. Whatever is swizzled comes first, to stay aligned to 1024 bytes.
constexpr int SLOT_BYTES = 2 * KEYS * SIZE, OUT_ROW_BYTES = 2 * COLUMNS + 16;  // padded in place of a swizzle
constexpr int RING = 0, QUERIES = RING + SLOTS * SLOT_BYTES, OUT_ROWS = QUERIES + 2 * ROWS * SIZE;
constexpr int TILE = OUT_ROWS + ROWS * OUT_ROW_BYTES;
constexpr int FULL = TILE + 32, EMPTY = FULL + 8 * SLOTS, TILE_FULL = EMPTY + 8 * SLOTS, TILE_EMPTY = TILE_FULL + 8;
constexpr int LANDED = FP8_CACHE ? TILE_EMPTY + 8 : FULL;  // where TMA reports

// A position in the ring buffer. The parity flips each time the ring wraps around.
struct Slot {
  u32 index = 0, parity = 0;

  INLINE Slot next() const { return index + 1 == SLOTS ? Slot{0, parity ^ 1} : Slot{index + 1, parity}; }
};

// ---- The producer

// Turns rising ticket numbers into tiles. Each lane holds one of 32 sequences.
class Schedule {
  int next_sequence = 0, end = 0, start = 0, queries = 0, length = 0, page_start = 0;

  static INLINE int tiles_for(int queries) { return queries == 1 ? 0 : u32(queries + TOKENS - 1) / TOKENS; }

  INLINE void read_sequences(const Batch& batch, int lane) {
    const int sequence = next_sequence + lane;
    next_sequence += 32;
    queries = 0;
    if (sequence < batch.sequences) {
      start = read_batch(batch.query_start + sequence);
      queries = read_batch(batch.query_start + sequence + 1) - start;
      length = read_batch(batch.lengths + sequence);
      page_start = read_batch(batch.page_start + sequence);
    }
    end = tickets + sum_up_to(lane, tiles_for(queries) * KV_HEADS);
    tickets = __shfl_sync(~0u, end, 31);
  }

 public:
  int tickets = 0;  // of all sequences read so far

  INLINE Tile find(const Batch& batch, int ticket, int lane, const int*& pages) {
    while (ticket >= tickets) {
      if (next_sequence >= batch.sequences) return {};
      read_sequences(batch, lane);
    }
    const int owner = __ffs(__ballot_sync(~0u, ticket < end)) - 1;
    const auto owners = [&](int value) { return __shfl_sync(~0u, value, owner); };
    const int count = owners(queries), keys = owners(length), tiles = tiles_for(count);
    pages = batch.pages + owners(page_start);

    // KV heads run side by side, as long as all their keys fit in L2.
    u32 together = KV_HEADS;
    while (together % 2 == 0 && together * keys > KEYS_IN_L2) together /= 2;
    const u32 remaining = owners(end) - 1 - ticket, place = remaining / together;
    const int first = place % tiles * TOKENS, kv_head = place / tiles * together + remaining % together;
    const int tokens = min(count - first, TOKENS), position = keys - count + first;
    const int last_run = max(position + tokens - 1, 0) / KEYS;
    return {owners(start) + first, tokens, kv_head, position, keys, last_run * KEYS,
            last_run + 1 - first_visible(position) / KEYS};
  }
};

INLINE void fill_slot(Slot& slot, u32 base, const TensorMap& map, int page, int kv_head, int lane) {
  const u32 landed = base + LANDED + 8 * slot.index;
  wait_barrier(base + EMPTY + 8 * slot.index, slot.parity ^ 1);
  if (lane == 0) arrive_expecting(landed, SLOT_BYTES / (FP8_CACHE ? 2 : 1));
  __syncwarp();
  if (lane < KEYS / PAGE)
    load_page(base + RING + slot.index * SLOT_BYTES + lane * PAGE_BYTES, map, page, kv_head, landed);
  slot = slot.next();
}

INLINE void announce(const Tile& tile, const TensorMap& q_map, u32 base) {
  shared_at<Tile>(TILE) = tile;
  const u32 full = base + TILE_FULL;
  arrive_expecting(full, tile.runs ? 2 * TOKENS * SHARE * SIZE : 0);
#pragma unroll
  for (int half = 0; half < HALVES; ++half)
    if (tile.runs) load_box_4d(base + QUERIES + half * ROWS * 128, q_map, 64 * half, 0, tile.kv_head, tile.token, full);
}

INLINE void produce(const Batch& batch, const TensorMap& q_map, const TensorMap& k_map, const TensorMap& v_map,
                    const float* cache_scales, u32* counter, u32 base, int lane) {
  Schedule schedule;
  Slot slot;
  int ticket = blockIdx.x;
  for (u32 parity = 1;; parity ^= 1) {
    const int* pages;
    Tile tile = schedule.find(batch, ticket, lane, pages);
    const auto page_at = [&](int first_key) {
      const int key = first_key + PAGE * lane;
      if (WINDOW && key + PAGE <= first_visible(tile.position)) return NO_PAGE;  // it may have been freed
      return lane < KEYS / PAGE && key < tile.position + tile.tokens ? read_batch(pages + key / PAGE) : NO_PAGE;
    };
    int page = page_at(tile.last_key);
    wait_for_earlier_kernels();
    if (FP8_CACHE) tile.key_scale = __ldcg(cache_scales + tile.kv_head);
    wait_barrier(base + TILE_EMPTY, parity);
    if (lane == 0) announce(tile, q_map, base);
    if (!tile.runs) break;

#pragma unroll 1
    for (int run = 1; run <= tile.runs; ++run) {
      int next_page = NO_PAGE;
      if (run < tile.runs)
        next_page = page_at(tile.last_key - run * KEYS);
      else if (lane == 0)
        ticket = atomicInc(counter, 1u << 30);  // atomicAdd would wait for its result at once, to share it
      fill_slot(slot, base, k_map, page, tile.kv_head, lane);
      fill_slot(slot, base, v_map, page, tile.kv_head, lane);
      page = next_page;
    }
    ticket = gridDim.x + __shfl_sync(~0u, ticket, 0);
  }
  // Each tile was followed by one draw, so the last draw is known by its number.
  if (lane == 0 && ticket == gridDim.x + schedule.tickets - 1) *counter = 0;
}

// ---- The warps that widen e4m3 to float16

// Widens two blocks of 8 keys by 128 codes. Eight neighbouring lanes take 64 codes of each of two keys, five apart
// in the swizzle, so that neither their reads nor their writes share a bank.
INLINE void widen_blocks(u32 source, u32 target, int lane) {
  const u32 piece = lane % 4 + lane / 8 % 2 * 4, first_key = lane / 16 * 2 ^ lane / 4 % 2 * 5;
  uint4 codes[4];
#pragma unroll
  for (int i = 0; i < 4; ++i) codes[i] = shared_at<uint4>(source + i / 2 * 1024 + swizzled(first_key ^ i % 2, piece));
  __syncwarp();
#pragma unroll
  for (int i = 0; i < 4; ++i) widen_to(target + i / 2 * 2048 + piece_offset(first_key ^ i % 2, 2 * piece), codes[i]);
}

// Codes fill the first half of their page. The last go first, so that none is overwritten before it is read.
INLINE void widen_page(u32 page, int lane) {
  if (WIDE) widen_blocks(page + 2048, page + 4096, lane);
  widen_blocks(page, page, lane);
}

INLINE void widen_slots(u32 base, int widener, int lane) {
  Slot slot;
  int page = widener;  // the turns run on from slot to slot
  for (u32 parity = 0;; parity ^= 1) {
    wait_barrier(base + TILE_FULL, parity);
    const int runs = shared_at<Tile>(TILE).runs;
    if (!runs) return;
    __syncwarp();
    if (lane == 0) arrive(base + TILE_EMPTY);
#pragma unroll 1
    for (int left = 2 * runs; left > 0; --left, page -= KEYS / PAGE, slot = slot.next()) {
      wait_barrier(base + LANDED + 8 * slot.index, slot.parity);
#pragma unroll 1
      for (; page < KEYS / PAGE; page += WIDENERS) widen_page(RING + slot.index * SLOT_BYTES + page * PAGE_BYTES, lane);
      fence_async_proxy();
      __syncwarp();
      if (lane == 0) arrive(base + FULL + 8 * slot.index);
    }
  }
}

// ---- The consumers
//
// A warp has 16 rows. A thread has rows lane / 4 and that plus 8, and of every 8 columns the two at 2 * (lane % 4).
// So value i is in its row i / 2 % 2, and in the group of columns i / 4.

class Consumer {
  const u32 base;
  const int warp, lane;
  const float softmax_scale;
  const float* const cache_scales;

  u32 queries[WIDE ? 1 : SIZE / 16][4], weights[KEYS / 16][4];
  float scores[KEYS / 2], out[PARTS][COLUMNS / 2], best[2], total[2], scale;
  Slot slot;
  u32 tile_parity = 0;

  INLINE u32 wait_for(const Slot& slot) const {
    wait_barrier(base + FULL + 8 * slot.index, slot.parity);
    return base + RING + slot.index * SLOT_BYTES;
  }

  INLINE void release(const Slot& slot) const {
    if (lane == 0) arrive(base + EMPTY + 8 * slot.index);
  }

  INLINE void wait_for_turn() const { asm volatile("bar.sync %0, 256;" ::"r"(1 + warp / 4) : "memory"); }
  INLINE void end_turn() const { asm volatile("bar.arrive %0, 256;" ::"r"(2 - warp / 4) : "memory"); }

  INLINE void read_queries() {
    const u32 row = base + QUERIES + (16 * warp + lane % 16) * 128;
#pragma unroll
    for (int i = 0; i < SIZE / 16; ++i)
      read_matrices(queries[i], row + i / 4 * ROWS * 128 + 16 * ((i % 4 * 2 + lane / 16) ^ lane % 8));
    __syncwarp();
    if (lane == 0) arrive(base + TILE_EMPTY);
#pragma unroll
    for (int i = 0; i < SIZE / 4; ++i) queries[i / 4][i % 4] = as_operands(queries[i / 4][i % 4]);
  }

  // A warp turns its rows into float16 in place. The warpgroup meets in `wait_for_turn` before it multiplies them.
  INLINE void convert_queries() const {
#pragma unroll 1
    for (int half = 0; half < HALVES; ++half) {
#pragma unroll
      for (int i = 0; i < 4; ++i) {
        uint4& pairs = shared_at<uint4>(QUERIES + (half * ROWS + 16 * warp + 4 * i) * 128 + 16 * lane);
        pairs = {as_operands(pairs.x), as_operands(pairs.y), as_operands(pairs.z), as_operands(pairs.w)};
      }
    }
    fence_async_proxy();
  }

  // After the scores of a run. A tile's final run is the one with its first visible key.
  INLINE void release_queries(const Tile& tile, int first_key) const {
    if (WIDE && lane == 0 && first_key <= first_visible(tile.position)) arrive(base + TILE_EMPTY);
  }

  INLINE Tile take_tile() {
    wait_barrier(base + TILE_FULL, tile_parity);
    tile_parity ^= 1;
    Tile tile = shared_at<Tile>(TILE);
    tile.runs = __shfl_sync(~0u, tile.runs, 0);  // so that the compiler keeps descriptors in uniform registers
    if constexpr (!WIDE) read_queries();
    else if (FP8_CACHE && BFLOAT16) convert_queries();
    scale = FP8_CACHE ? softmax_scale * tile.key_scale : softmax_scale;
    return tile;
  }

  // From the start of this run, `used` counts the keys of the sequence, and `unseen` those before the tile's window.
  INLINE u32 wait_for_values(int used, int unseen) const {
    const u32 values = wait_for(slot);
    if (WINDOW && unseen % PAGE) clear_start_of_page(values, unseen, lane);
    if (used < KEYS) {
      clear_rest_of_page(values, used, lane);
      fence_async_proxy();
      __syncwarp();
    }
    return values;
  }

  INLINE void start_scores(u32 keys) {
    const u64 first = describe_rows(keys, GROUP_BYTES);
    open_multiplies();
#pragma unroll
    for (int i = 0; i < SIZE / 16; ++i) {
      const u64 right = first + (i / 4 * 1024 + i % 4 * 32) / 16;
#if SIZE > 128
      const u64 own_queries = describe_rows(base + QUERIES + warp / 4 * 64 * 128);
      start_multiply(scores, own_queries + (i / 4 * ROWS * 128 + i % 4 * 32) / 16, right, i > 0);
#else
      start_multiply<false>(scores, queries[i], right, i > 0);
#endif
    }
    close_multiplies();
  }

  INLINE void start_values(u32 values) {
    const u64 first = describe_transposed(values, GROUP_BYTES);
    open_multiplies();
#pragma unroll
    for (int i = 0; i < KEYS / 16; ++i) {
#pragma unroll
      for (int part = 0; part < PARTS; ++part)
        start_multiply<true>(out[part], weights[i], first + (i * PAGE_BYTES + part * 2048) / 16, true);
    }
    close_multiplies();
  }

  INLINE void wait_for_out() {
    wait_for_sum<0>(out[0]);
    if (WIDE) pin(out[PARTS - 1]);
  }

  INLINE void mask(const Tile& tile, int first_key) {
    const bool after_every_start = !LOCAL || first_key >= first_visible(tile.position + TOKENS - 1);
    if (first_key + KEYS - 1 <= tile.position && after_every_start) return;
#pragma unroll
    for (int row = 0; row < 2; ++row) {
      const int position = tile.position + u32(16 * warp + 8 * row + lane / 4) / SHARE, own = first_key + lane % 4 * 2;
      const int low = first_visible(position) - own, high = position - own;
#pragma unroll
      for (int i = 0; i < KEYS / 4; ++i) {
        const int column = i / 2 * 8 + i % 2;
        if (column > high || (LOCAL && column < low)) scores[i / 2 * 4 + 2 * row + i % 2] = minus_infinity();
      }
    }
  }

  // Turns scores into weights in place. Returns whether earlier sums must be multiplied by `decay`.
  template <bool FIRST>
  INLINE bool exponentiate(float (&decay)[2]) {
    float largest[2];
#pragma unroll
    for (int row = 0; row < 2; ++row) {
      float chains[2] = {FIRST ? NO_SCORE : best[row], scores[2 * row + 1]};
#pragma unroll
      for (int i = 0; i < KEYS / 4; ++i)
        if (i != 1) chains[i % 2] = fmaxf(chains[i % 2], scores[i / 2 * 4 + 2 * row + i % 2]);
      largest[row] = largest_across<1, 2>(fmaxf(chains[0], chains[1]));
    }
    // Each row decides for itself. Rows past the tile's end hold anything, and must not change the others' bits.
    const bool jumps[2] = {(largest[0] - best[0]) * scale > SLACK, (largest[1] - best[1]) * scale > SLACK};
    const bool moves = FIRST || __any_sync(~0u, jumps[0] || jumps[1]);
#pragma unroll
    for (int row = 0; row < 2; ++row) {
      const float reference = FIRST || jumps[row] ? largest[row] : best[row], offset = -reference * scale;
      decay[row] = FIRST ? 0 : power_of_two((best[row] - reference) * scale);
      best[row] = reference;
      float sum = FIRST ? 0 : total[row] * decay[row];
#pragma unroll
      for (int i = 0; i < KEYS / 4; ++i) {
        float& score = scores[i / 2 * 4 + 2 * row + i % 2];
        sum += score = power_of_two(fmaf(score, scale, offset));
      }
      total[row] = sum;
    }
    pin(scores);
    return moves;
  }

  INLINE void round_weights() {
#pragma unroll
    for (int i = 0; i < KEYS / 4; ++i) weights[i / 4][i % 4] = operand_pair(scores[2 * i], scores[2 * i + 1]);
  }

  // Scores a run of keys, and meanwhile adds the values of the run before, which `used` and `unseen` describe.
  template <bool FIRST>
  INLINE void step(const Tile& tile, int first_key, int used, int unseen) {
    const Slot value_slot = slot, key_slot = slot.next();
    const u32 values = wait_for_values(used, unseen), keys = wait_for(key_slot);
    slot = key_slot.next();
    wait_for_turn();
    start_scores(keys);
    start_values(values);
    end_turn();
    wait_for_sum<1>(scores);
    release(key_slot);
    release_queries(tile, first_key);
    mask(tile, first_key);
    float decay[2];
    const bool moves = exponentiate<FIRST>(decay);
    // This barrier has long been passed. But the assembler would move the wait for `out` above the exponentials,
    // and cannot move it above a branch that depends on them.
    wait_barrier(base + FULL + 8 * value_slot.index, value_slot.parity ^ (total[0] + total[1] < 0));
    wait_for_out();
    release(value_slot);
    round_weights();
    if (!FIRST && moves) {
#pragma unroll
      for (int i = 0; i < SIZE / 2; ++i) out[i / (COLUMNS / 2)][i % (COLUMNS / 2)] *= decay[i / 2 % 2];
    }
  }

  // After a tile's last scores, while `best` and `scale` are still its own. Four lanes share a row's total.
  INLINE void add_sinks(const Tile& tile, const float* sinks) {
#pragma unroll
    for (int row = 0; row < 2; ++row) {
      const int head = tile.kv_head * SHARE + u32(16 * warp + 8 * row + lane / 4) % SHARE;
      total[row] += sink_weight(sinks + head, best[row] * scale) / 4;
    }
  }

  INLINE void clear_out() {
#pragma unroll
    for (int i = 0; i < SIZE / 2; ++i) out[i / (COLUMNS / 2)][i % (COLUMNS / 2)] = 0;
  }

  INLINE void store(const Tile& tile, const float (&totals)[2], u8* target, float* target_scales) {
    const float value_scale = FP8_CACHE ? __ldg(cache_scales + KV_HEADS + tile.kv_head) : 1;
    const float inverse[2] = {value_scale * inverse_or_zero(sum_across<1, 2>(totals[0])),
                              value_scale * inverse_or_zero(sum_across<1, 2>(totals[1]))};
#pragma unroll
    for (int part = 0; part < PARTS; ++part) store_part(tile, part, inverse, target, target_scales);
  }

  // Each warp sends its own 16 rows through shared memory, so that they leave in whole sectors.
  INLINE void store_part(const Tile& tile, int part, const float (&inverse)[2], u8* target, float* target_scales) {
    const float(&sums)[COLUMNS / 2] = out[part];
    const u32 rows = OUT_ROWS + 16 * warp * OUT_ROW_BYTES, own = rows + lane % 16 * OUT_ROW_BYTES;
    __syncwarp();
#pragma unroll
    for (int column = 0; column < COLUMNS; column += 16) {
      u32 pairs[4];
#pragma unroll
      for (int i = 0; i < 4; ++i)
        pairs[i] = round_pair(sums[column / 2 + 2 * i] * inverse[i % 2], sums[column / 2 + 2 * i + 1] * inverse[i % 2]);
      store_matrices(base + own + 2 * column + lane / 16 * 16, pairs);
    }
    __syncwarp();

    const i64 first_head = (i64(tile.token) * KV_HEADS + tile.kv_head) * SHARE;
    // Where a row's part lies in the result, in units of COLUMNS values.
    const auto place_of = [&](u32 row) {
      return (first_head + (row / SHARE * KV_HEADS * SHARE + row % SHARE)) * PARTS + part;
    };
    if (QUANTIZED) {
      // Two lanes to a row, which take 16 values in turn. Heads of 64 share a group with their neighbour.
      const u32 row = 16 * warp + lane % 16;
      u32 pairs[COLUMNS / 4];
#pragma unroll
      for (int i = 0; i < COLUMNS / 16; ++i)
        reinterpret_cast<uint4*>(pairs)[i] =
            *reinterpret_cast<const uint4*>(shared + own + i / 2 * 64 + lane / 16 * 32 + i % 2 * 16);
      const float largest = largest_across<16, 16>(largest_magnitude(pairs));
      const Encoder encoder(SIZE == 64 ? largest_across<1, 1>(largest) : largest);
      if (row >= tile.tokens * SHARE) return;
      if (lane < 16 && row * SIZE % 128 == 0) target_scales[place_of(row) / (128 / COLUMNS)] = encoder.scale;
#pragma unroll
      for (int i = 0; i < COLUMNS / 32; ++i) {
        const auto codes = [&](int j) { return encoder.four_codes(pairs[8 * i + 2 * j], pairs[8 * i + 2 * j + 1]); };
        reinterpret_cast<uint4*>(target + place_of(row) * COLUMNS)[2 * i + lane / 16] =
            {codes(0), codes(1), codes(2), codes(3)};
      }
    } else {
      constexpr int PIECES = COLUMNS / 8;
#pragma unroll
      for (int i = 0; i < PIECES / 2; ++i) {
        const u32 row = 32 / PIECES * i + lane / PIECES, piece = lane % PIECES;
        const uint4 values = *reinterpret_cast<const uint4*>(shared + rows + row * OUT_ROW_BYTES + 16 * piece);
        if (16 * warp + row < tile.tokens * SHARE)
          reinterpret_cast<uint4*>(target + place_of(16 * warp + row) * 2 * COLUMNS)[piece] = values;
      }
    }
  }

 public:
  INLINE Consumer(u32 base, int warp, int lane, float softmax_scale, const float* cache_scales)
      : base(base), warp(warp), lane(lane), softmax_scale(softmax_scale), cache_scales(cache_scales) {}

  INLINE void run(u8* target, float* target_scales, const float* sinks) {
    Tile tile = take_tile();
    if (!tile.runs) return;
    if (warp >= 4) end_turn();
    const u32 keys = wait_for(slot);
    wait_for_turn();
    start_scores(keys);
    end_turn();
    wait_for_sum<0>(scores);
    release(slot);
    release_queries(tile, tile.last_key);
    slot = slot.next();
    mask(tile, tile.last_key);
    float decay[2];
    exponentiate<true>(decay);
    round_weights();

    for (;;) {
      clear_out();
      int first_key = tile.last_key;
#pragma unroll 1
      for (int run = 1; run < tile.runs; ++run, first_key -= KEYS)
        step<false>(tile, first_key - KEYS, tile.length - first_key, 0);

      if (SINKS) add_sinks(tile, sinks);
      const Tile next = take_tile();
      const float totals[2] = {total[0], total[1]};
      const int unseen = WINDOW ? first_visible(tile.position) - first_key : 0;
      if (next.runs) {
        step<true>(next, next.last_key, tile.length - first_key, unseen);
      } else {
        start_values(wait_for_values(tile.length - first_key, unseen));
        wait_for_out();
      }
      store(tile, totals, target, target_scales);
      if (!next.runs) return;
      tile = next;
    }
  }
};

extern "C" __global__ void __launch_bounds__(384, 1)
sm90_prefill(const __grid_constant__ TensorMap q_map, const __grid_constant__ TensorMap k_map,
             const __grid_constant__ TensorMap v_map, u8* out, float* out_scales, const int* query_start,
             const int* lengths, const int* page_start, const int* pages, u32* counter, i64 sequences, float scale,
             const float* cache_scales SINKS_PARAMETER) {
  const u32 base = __cvta_generic_to_shared(shared);
  const int warp = __shfl_sync(~0u, threadIdx.x / 32, 0), lane = threadIdx.x % 32;

  let_next_kernel_start();
  if (threadIdx.x == 0) {
    prefetch_map(q_map), prefetch_map(k_map), prefetch_map(v_map);
    for (int slot = 0; slot < SLOTS; ++slot) {
      init_barrier(base + LANDED + 8 * slot, 1);
      if (FP8_CACHE) init_barrier(base + FULL + 8 * slot, WIDENERS);
      init_barrier(base + EMPTY + 8 * slot, CONSUMER_WARPS);
    }
    init_barrier(base + TILE_FULL, 1);
    init_barrier(base + TILE_EMPTY, CONSUMER_WARPS + WIDENERS);
    fence_async_proxy();
  }
  __syncthreads();

  // Consumers touch global memory only for a tile, which the producer announces after earlier kernels are done.
  if (warp < 4) {
    asm volatile("setmaxnreg.dec.sync.aligned.u32 40;");
    const Batch batch{query_start, lengths, page_start, pages, int(sequences)};
    if (warp == 0) produce(batch, q_map, k_map, v_map, cache_scales, counter, base, lane);
    else if (FP8_CACHE) widen_slots(base, warp - 1, lane);
  } else {
    asm volatile("setmaxnreg.inc.sync.aligned.u32 232;");
    Consumer(base, warp - 4, lane, scale, cache_scales).run(out, out_scales, SINKS_FROM(0));
  }
}

}  // namespace attention
