// How pages of keys or values lie in shared memory.
//
// One TMA request brings one head of one page, as [2 groups of keys][HALVES][8 keys][128 bytes] under the
// 128-byte swizzle. So in a run of pages, groups of eight keys lie evenly apart, which wgmma needs.
//
// Macros: KV_HEADS; SHARE (query heads for each); SIZE (of a head); VALUE_BYTES (in shared memory);
// CHUNK and WINDOW (one or both are 0); SINKS; QUANTIZED; and those of sm90_attention.cuh.

#include "sm90_attention.cuh"

namespace attention {

constexpr int PIECES = SIZE * VALUE_BYTES / 16;  // the 16-byte pieces in one key
constexpr int HALVES = PIECES / 8, GROUP_BYTES = 8 * 16 * PIECES, PAGE_BYTES = 2 * GROUP_BYTES;

constexpr bool LOCAL = CHUNK || WINDOW;  // a query may not see its sequence's first keys

INLINE int first_visible(int position) {
  if (WINDOW) return max(position + 1 - WINDOW, 0);
  return CHUNK ? u32(max(position, 0)) / max(CHUNK, 1) * CHUNK : 0;
}

// A sink is one more logit in a head's softmax, with no value. Only a kernel with sinks has the parameter.
#if SINKS
#define SINKS_PARAMETER , const float* sinks
#define SINKS_FROM(head) (sinks + (head))
#else
#define SINKS_PARAMETER
#define SINKS_FROM(head) nullptr
#endif

// What a sink adds to a softmax total whose scaled reference is `best`. If this overflows, the output is rightly zero.
INLINE float sink_weight(const float* sink, float best) { return power_of_two(__ldg(sink) * 1.44269504f - best); }

INLINE int first_half_of(int kv_head) { return SIZE / (FP8_CACHE ? 128 : 64) * kv_head; }

INLINE void load_page(u32 target, const TensorMap& map, int page, int kv_head, u32 barrier) {
  load_box_4d(target, map, 0, 0, first_half_of(kv_head), 2 * page, barrier);
}

// For decode, which reads a page only once unless sequences share it.
INLINE void load_page_once(u32 target, const TensorMap& map, int page, int kv_head, u32 barrier) {
  asm volatile("cp.async.bulk.tensor.4d.shared::cluster.global.mbarrier::complete_tx::bytes.L2::cache_hint"
               " [%0], [%1, {0, 0, %2, %3}], [%4], %5;"
               ::"r"(target), "l"(&map), "r"(first_half_of(kv_head)), "r"(2 * page), "r"(barrier), "l"(EVICT_FIRST)
               : "memory");
}

// Where the 16-byte `piece` of a key lies in a run of pages.
INLINE u32 piece_offset(u32 key, u32 piece) {
  return key / 8 * GROUP_BYTES + piece / 8 * 1024 + swizzled(key % 8, piece % 8);
}

// A warp zeroes values from key `used` to the end of its page. Unused slots may hold NaN, and 0 x NaN is NaN.
INLINE void clear_rest_of_page(u32 values, u32 used, int lane) {
#pragma unroll 1
  for (u32 key = used + lane / PIECES; key < PAGE * pages_for(used); key += 32 / PIECES)
    asm volatile("st.shared.v4.b32 [%0], {0, 0, 0, 0};" ::"r"(values + piece_offset(key, lane % PIECES)) : "memory");
}

// The same for the slots that have left the window, in the page of key `first_seen`. TMA or wgmma may come next.
INLINE void clear_start_of_page(u32 values, u32 first_seen, int lane) {
#pragma unroll 1
  for (u32 key = first_seen / PAGE * PAGE + lane / PIECES; key < first_seen; key += 32 / PIECES)
    asm volatile("st.shared.v4.b32 [%0], {0, 0, 0, 0};" ::"r"(values + piece_offset(key, lane % PIECES)) : "memory");
  fence_async_proxy();
  __syncwarp();
}

}  // namespace attention
