// Attention over the paged cache for Hopper, for sequences with one query. It is built for latency.
//
// A cluster takes one KV head of one sequence, and deals its pages out to all of its warps. Each warp fetches its
// own pages by TMA and keeps its own sums, so none waits for another until the end. Then a block merges its warps'
// sums, and sends them straight into the shared memory of the block that finishes that part of the output.
//
//  - Keys are the rows of each multiply, and the few query heads its columns, so little of mma.sync is padding.
//  - While the previous kernel still runs, a warp looks up its pages.
//  - With ROPE, this kernel also makes the new token's key and value, and caches them. Then the previous kernel
//    writes nothing to the cache, so the first pages (all of a short sequence) are fetched while it runs.
//  - The next kernel may start when a warp has requested its last page. Its weights then follow the pages.
//  - A verify step lists each of its rows as a sequence. Up to TOKENS of them that have the same pages go to one
//    cluster, as further query heads, so that their keys are read once.
//
// Macros: WARPS; STAGES (pages that each has in flight); and those of the headers.

#include "sm90_pages.cuh"
#include "sm90_heads.cuh"
#include "sm90_operands.cuh"

namespace attention {

constexpr int OCTETS = (QUERIES + 7) / 8;  // groups of eight query heads
constexpr int GROUPS = (QUERIES * SIZE + 127) / 128;  // groups of 128 output values; a warp merges one at a time
constexpr int MOST_SPLITS = 16;

struct Softmax {
  float best, total;  // `best` is scaled
};

// Shared memory. In the end a warp's ring holds its sums.
constexpr int STAGE_BYTES = 2 * PAGE_BYTES, RING_BYTES = STAGES * STAGE_BYTES, LETTER_BYTES = 4 * 128 + 16;
constexpr int RINGS = 0, HEADS = RINGS + WARPS * RING_BYTES, SOFTMAXES = HEADS + HEAD_ROWS * HEAD_ROW_BYTES;
constexpr int FULL = SOFTMAXES + WARPS * 16 * 8;
constexpr int DELIVERED = FULL + 8 * WARPS * STAGES, INBOX = (DELIVERED + 8 + 15) / 16 * 16;
static_assert(4 * 8 * OCTETS * SIZE <= RING_BYTES);

// ---- Messages between the blocks of a cluster

INLINE u32 in_block(u32 address, u32 rank) {
  asm("mapa.shared::cluster.u32 %0, %0, %1;" : "+r"(address) : "r"(rank));
  return address;
}

INLINE void send(u32 target, float4 values, u32 barrier) {
  asm volatile("st.async.shared::cluster.mbarrier::complete_tx::bytes.v4.f32 [%0], {%1, %2, %3, %4}, [%5];"
               ::"r"(target), "f"(values.x), "f"(values.y), "f"(values.z), "f"(values.w), "r"(barrier) : "memory");
}

INLINE void send(u32 target, Softmax softmax, u32 barrier) {
  asm volatile("st.async.shared::cluster.mbarrier::complete_tx::bytes.v2.f32 [%0], {%1, %2}, [%3];" ::"r"(target),
               "f"(softmax.best), "f"(softmax.total), "r"(barrier) : "memory");
}

INLINE void wait_for_letters(u32 barrier) {
  asm volatile(
      "{ .reg .pred done;\n"
      "again: mbarrier.try_wait.parity.acquire.cluster.shared::cta.b64 done, [%0], 0;\n"
      "@!done bra again; }" ::"r"(barrier) : "memory");
}

// ---- Sequences that one cluster takes together

struct Run {
  int first_length;  // each further sequence has the same pages, and one more key
  int tokens = 1;  // 0 if another cluster takes this sequence

  INLINE int length_of(int token) const { return TOKENS == 1 ? first_length : first_length + min(token, tokens - 1); }
  INLINE int length() const { return length_of(TOKENS - 1); }
};

// Runs stay within aligned groups of TOKENS sequences, so every cluster of a group sees the same runs.
INLINE Run find_run(const int* lengths, const int* page_start, int sequence, int sequences) {
  if (TOKENS == 1) return {read_batch(lengths + sequence)};
  const int first = sequence / TOKENS * TOKENS;
  int length[TOKENS], table[TOKENS];
#pragma unroll
  for (int i = 0; i < TOKENS; ++i) {
    length[i] = first + i < sequences ? read_batch(lengths + first + i) : 0;
    table[i] = first + i < sequences ? read_batch(page_start + first + i) : 0;
  }
  Run run = {0, 0};
#pragma unroll
  for (int i = 0; i < TOKENS; ++i) {
    const bool continues = i > 0 && length[i - 1] > 0 && length[i] == length[i - 1] + 1 && table[i] == table[i - 1];
    if (first + i == sequence) run = {length[i], continues ? 0 : 1};
    else if (continues && run.tokens > 0 && first + i == sequence + run.tokens) ++run.tokens;
  }
  return run;
}

// ---- One warp's pages
//
// A thread has heads 2 * (lane % 4) and the next of each octet. Of 16 keys, or 16 rows of the output, it has
// lane / 4 and that plus 8. So value i of four is of its head i % 2.

// Swizzled, so that the four pairs of heads that a warp stores at once fall into different banks.
INLINE u32 sum_offset(u32 head, u32 dimension) { return 4 * (head * SIZE + (dimension ^ head / 2 % 4 * 8)); }

class Sums {
  u32 queries[OCTETS][SIZE / 16][2];
  float out[OCTETS][SIZE / 16][4] = {};
  Softmax softmax[OCTETS][2];

 public:
  INLINE Sums(u32 rows, int lane) {
#pragma unroll
    for (int octet = 0; octet < OCTETS; ++octet) {
      read_queries(queries[octet], rows, 8 * octet, lane);
      softmax[octet][0] = softmax[octet][1] = {NO_SCORE, 0};
    }
  }

  // `first_key` is the position of the page's first key.
  INLINE void add_page(u32 keys, u32 values, int first_key, const Run& run, float scale, int lane) {
    float scores[OCTETS][2][4] = {};  // two chains, for latency
    Left left;
#pragma unroll
    for (int i = 0; i < SIZE / 16; ++i) {
      if (i % PER_READ == 0) read_keys(left, keys, i / PER_READ, lane);
#pragma unroll
      for (int octet = 0; octet < OCTETS; ++octet)
        multiply_add(scores[octet][i % 2], left[i % PER_READ], queries[octet][i]);
    }

    u32 weights[OCTETS][2];
#pragma unroll
    for (int octet = 0; octet < OCTETS; ++octet) {
      float own[4];
#pragma unroll
      for (int i = 0; i < 4; ++i) {
        const int key = i / 2 * 8 + lane / 4, length = run.length_of((8 * octet + lane % 4 * 2 + i % 2) / SHARE);
        const int start = first_visible(length - 1) - first_key, stop = length - first_key;
        const bool seen = key < stop && (!LOCAL || key >= start);
        own[i] = seen ? (scores[octet][0][i] + scores[octet][1][i]) * scale : minus_infinity();
      }
#pragma unroll
      for (int head = 0; head < 2; ++head) {
        Softmax& state = softmax[octet][head];
        const float best = fmaxf(state.best, largest_across<4, 16>(fmaxf(own[head], own[head + 2])));
        const float decay = power_of_two(state.best - best);
        own[head] = power_of_two(own[head] - best), own[head + 2] = power_of_two(own[head + 2] - best);
        state = {best, state.total * decay + own[head] + own[head + 2]};
#pragma unroll
        for (int i = 0; i < SIZE / 8; ++i) out[octet][i / 2][i % 2 * 2 + head] *= decay;
      }
#pragma unroll
      for (int i = 0; i < 2; ++i) weights[octet][i] = transpose_matrix(operand_pair(own[2 * i], own[2 * i + 1]));
    }

#pragma unroll
    for (int i = 0; i < SIZE / 16; ++i) {
      if (i % PER_READ == 0) read_values(left, values, i / PER_READ, lane);
#pragma unroll
      for (int octet = 0; octet < OCTETS; ++octet) multiply_add(out[octet][i], left[i % PER_READ], weights[octet]);
    }
  }

  INLINE void publish(float value_scale, int warp, int lane) const {
#pragma unroll
    for (int i = 0; i < 2 * OCTETS; ++i) {
      const int head = i / 2 * 8 + lane % 4 * 2 + i % 2;
      const Softmax own = softmax[i / 2][i % 2];
      const float total = sum_across<4, 16>(own.total);
      if (lane < 4) shared_at<Softmax>(SOFTMAXES + 8 * (16 * warp + head)) = {own.best, total};
#pragma unroll
      for (int j = 0; j < SIZE / 8; ++j) {
        const u32 offset = sum_offset(head, j / 2 % 2 * 16 + dimension_of(j % 2, lane)) + j / 4 * 128;
        shared_at<float>(RINGS + warp * RING_BYTES + offset) = out[i / 2][j / 2][j % 2 * 2 + i % 2] * value_scale;
      }
    }
  }
};

// Copies 16 bytes of the new key and value to place `key` of their page, in the ring and in the cache.
INLINE void add_new_piece(u32 stage, u16* k_cache, u16* v_cache, int page, int key, int kv_head, int index) {
  const int part = index / (SIZE / 8), piece = index % (SIZE / 8);
  if (part >= 2) return;
  const uint4 values = shared_at<uint4>(HEADS + (SHARE + part) * HEAD_ROW_BYTES + 16 * piece);
  shared_at<uint4>(stage + part * PAGE_BYTES + piece_offset(key, piece)) = values;
  u16* head = (part ? v_cache : k_cache) + ((i64(page) * PAGE + key) * KV_HEADS + kv_head) * SIZE;
  reinterpret_cast<uint4*>(head)[piece] = values;
}

// ---- Merging

struct Part {
  float4 sums;
  Softmax softmax;
};

// Merges COUNT partial results, evenly spaced in shared memory. The order is fixed, so results repeat bit for bit.
template <int COUNT>
INLINE Part merge(u32 sums, u32 sums_stride, u32 softmaxes, u32 softmax_stride) {
  Softmax each[COUNT];
  Part merged = {{0, 0, 0, 0}, {NO_SCORE, 0}};
#pragma unroll
  for (int i = 0; i < COUNT; ++i) {
    each[i] = shared_at<Softmax>(softmaxes + i * softmax_stride);
    merged.softmax.best = fmaxf(merged.softmax.best, each[i].best);
  }
#pragma unroll
  for (int i = 0; i < COUNT; ++i) {
    const float weight = power_of_two(each[i].best - merged.softmax.best);
    const float4 part = shared_at<float4>(sums + i * sums_stride);
    merged.softmax.total += weight * each[i].total;
    merged.sums.x += weight * part.x, merged.sums.y += weight * part.y;
    merged.sums.z += weight * part.z, merged.sums.w += weight * part.w;
  }
  return merged;
}

template <int SPLITS = MOST_SPLITS>
INLINE Part merge_letters(u32 letters, int splits, int lane) {
  if constexpr (SPLITS > 2)
    if (splits < SPLITS) return merge_letters<SPLITS / 2>(letters, splits, lane);
  return merge<SPLITS>(letters + 16 * lane, LETTER_BYTES, letters + 512 + lane / 16 * 8, LETTER_BYTES);
}

// `own_sinks` are those of this KV head's query heads. With several tokens, each has whole groups.
INLINE void store_group(const Part& part, const float* own_sinks, u8* out, float* out_scales, i64 first_value,
                        int tokens, int group, int lane) {
  if (TOKENS > 1) {
    const int token = group / (GROUPS / TOKENS);
    if (token >= tokens) return;
    first_value += token * KV_HEADS * SHARE * SIZE;
    group %= GROUPS / TOKENS;
  }
  float total = part.softmax.total;
  if (SINKS) total += sink_weight(own_sinks + min((128 * group + 4 * lane) / SIZE, SHARE - 1), part.softmax.best);
  const float inverse = inverse_or_zero(total);
  const u32 pairs[2] = {round_pair(part.sums.x * inverse, part.sums.y * inverse),
                        round_pair(part.sums.z * inverse, part.sums.w * inverse)};
  const int own = 128 * group + 4 * lane;
  if (QUANTIZED) {
    // Magnitudes order as their bits do, and integers have a reduction in one instruction.
    const Encoder encoder(__uint_as_float(__reduce_max_sync(~0u, __float_as_uint(largest_magnitude(pairs)))));
    *reinterpret_cast<u32*>(out + first_value + own) = encoder.four_codes(pairs[0], pairs[1]);
    if (lane == 0) out_scales[first_value / 128 + group] = encoder.scale;
  } else if (own < SHARE * SIZE) {
    *reinterpret_cast<uint2*>(out + 2 * (first_value + own)) = {pairs[0], pairs[1]};
  }
}

// It caps the registers. Heads of 256 need twice as many for their queries and sums.
constexpr int BLOCKS_PER_SM = OCTETS > 1 ? 1 : SIZE > 128 ? 2 : 20 / WARPS;

// `splits`, the size of a cluster, is 2 to the power of `split_bits`.
extern "C" __global__ void __launch_bounds__(32 * WARPS, BLOCKS_PER_SM)
sm90_decode(const __grid_constant__ TensorMap k_map, const __grid_constant__ TensorMap v_map, const u16* heads, u8* out,
            float* out_scales, const int* query_start, const int* lengths, const int* page_start, const int* pages,
            i64 split_bits, float scale, u16* k_cache, u16* v_cache, const float* cache_scales, const float* cos_sin,
            const u16* q_weight, const u16* k_weight, float eps SINKS_PARAMETER) {
  const u32 base = __cvta_generic_to_shared(shared);
  const int warp = __shfl_sync(~0u, threadIdx.x / 32, 0), lane = threadIdx.x % 32;
  const int bits = split_bits, splits = 1 << bits, split = blockIdx.x & (splits - 1);
  const int sequences = (gridDim.x >> bits) / KV_HEADS, place = (blockIdx.x >> bits) / KV_HEADS;
  // With runs, the sequences go in reverse. So a run's idle clusters start and exit before its working one.
  const int sequence = TOKENS > 1 ? sequences - 1 - place : place, kv_head = (blockIdx.x >> bits) % KV_HEADS;

  const int token = read_batch(query_start + sequence), queries = read_batch(query_start + sequence + 1) - token;
  const Run run = find_run(lengths, page_start, sequence, sequences);
  const int length = run.length(), earliest = first_visible(run.first_length - 1);
  pages += read_batch(page_start + sequence);
  if (queries != 1 || run.tokens == 0) {
    let_next_kernel_start();
    // This kernel must not end before they do. With runs, sequence 0 always starts one, so its cluster waits.
    if (TOKENS == 1 && blockIdx.x == 0) wait_for_earlier_kernels();
    return;
  }

  // Neighbouring pages go to different blocks, so that a short sequence is spread over every SM that it has.
  const int first = earliest / PAGE + (warp << bits) + split, stride = WARPS << bits, end = pages_for(length);
  if (first + STAGES * stride >= end) let_next_kernel_start();
  const auto page_for = [&](int turn) {
    return first + turn * stride < end ? read_batch(pages + first + turn * stride) : NO_PAGE;
  };
  int listed = page_for(lane);
  const int last_page = ROPE && length ? read_batch(pages + end - 1) : NO_PAGE;
  const HeadPart head_part({heads, q_weight, k_weight, cos_sin, eps}, token, run.tokens, kv_head, max(length - 1, 0));
  const float* own_sinks = SINKS_FROM(kv_head * SHARE);
  if (SINKS && threadIdx.x < SHARE) asm volatile("prefetch.global.L2 [%0];" ::"l"(own_sinks + threadIdx.x));

  const u32 ring = base + RINGS + warp * RING_BYTES, full = base + FULL + 8 * STAGES * warp;
  if (lane < STAGES) init_barrier(full + 8 * lane, 1);
  if (threadIdx.x == 0) {
    prefetch_map(k_map), prefetch_map(v_map);
    init_barrier(base + DELIVERED, 1);
    const int groups = (GROUPS - split + splits - 1) >> bits;  // group g is finished by block g % splits
    arrive_expecting(base + DELIVERED, groups * splits * LETTER_BYTES);
    asm volatile("fence.mbarrier_init.release.cluster;" ::: "memory");
  }
  fence_async_proxy();
  __syncwarp();
  if (splits > 1) asm volatile("barrier.cluster.arrive.relaxed.aligned;" ::: "memory");

  const auto request = [&](int page, int stage) {
    arrive_expecting(full + 8 * stage, STAGE_BYTES);
    load_page_once(ring + stage * STAGE_BYTES, k_map, page, kv_head, full + 8 * stage);
    load_page_once(ring + stage * STAGE_BYTES + PAGE_BYTES, v_map, page, kv_head, full + 8 * stage);
  };
  if (!ROPE) wait_for_earlier_kernels();
  if (lane < STAGES && listed != NO_PAGE) request(listed, lane);
  if (splits > 1) asm volatile("barrier.cluster.wait.aligned;" ::: "memory");  // every inbox is ready
  if (ROPE) wait_for_earlier_kernels();
  if (FP8_CACHE) scale *= __ldcg(cache_scales + kv_head);
  const float value_scale = FP8_CACHE ? __ldcg(cache_scales + KV_HEADS + kv_head) : 1;
  head_part.move_to(shared + HEADS, eps);
  __syncthreads();
  Sums sums(base + HEADS, lane);

  // Lane l lists the page of every turn that is l modulo 32, and requests it.
#pragma unroll 1
  for (u32 turn = 0, key = first * PAGE; key < length; ++turn, key += stride * PAGE) {
    const u32 stage = turn % STAGES, keys = ring + stage * STAGE_BYTES, ahead = turn + STAGES;
    if (key + STAGES * stride * PAGE >= length) let_next_kernel_start();
    if (ahead % 32 == 0) listed = page_for(ahead + lane);
    wait_barrier(full + 8 * stage, turn / STAGES % 2);
    if (length - key <= PAGE) {
      if (ROPE) add_new_piece(keys - base, k_cache, v_cache, last_page, length - key - 1, kv_head, lane);
      if (ROPE && SIZE > 128)
        add_new_piece(keys - base, k_cache, v_cache, last_page, length - key - 1, kv_head, 32 + lane);
      clear_rest_of_page(keys + PAGE_BYTES, length - key, lane);
      __syncwarp();
    }
    if (WINDOW && key < earliest) clear_start_of_page(keys + PAGE_BYTES, earliest - key, lane);
    sums.add_page(keys, keys + PAGE_BYTES, key, run, scale, lane);
    __syncwarp();
    if (lane == ahead % 32 && listed != NO_PAGE) request(listed, stage);
  }
  sums.publish(value_scale, warp, lane);
  __syncthreads();

  const i64 first_value = (i64(token) * KV_HEADS + kv_head) * SHARE * SIZE;
  for (int group = warp; group < GROUPS; group += WARPS) {
    const u32 own = 128 * group + 4 * lane, head = own / SIZE;
    const Part part = merge<WARPS>(RINGS + sum_offset(head, own % SIZE), RING_BYTES, SOFTMAXES + 8 * head, 16 * 8);
    if (splits == 1) {
      store_group(part, own_sinks, out, out_scales, first_value, run.tokens, group, lane);
    } else {
      const int owner = group & (splits - 1);
      const u32 letter = in_block(base + INBOX + (group - owner + split) * LETTER_BYTES, owner);
      const u32 delivered = in_block(base + DELIVERED, owner);
      send(letter + 16 * lane, part.sums, delivered);
      if (lane % 16 == 0) send(letter + 512 + lane / 2, part.softmax, delivered);
    }
  }
  if (splits == 1) return;
  for (int group = split + (warp << bits); group < GROUPS; group += stride) {
    wait_for_letters(base + DELIVERED);
    const Part part = merge_letters(INBOX + (group - split) * LETTER_BYTES, splits, lane);
    store_group(part, own_sinks, out, out_scales, first_value, run.tokens, group, lane);
  }
}

}  // namespace attention
