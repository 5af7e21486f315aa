// Merges the parts that sm90_mla.cu leaves. A block for each slot takes its share of that part's tile, so the work
// is even however the tiles were cut. Where parts are many, several lanes share them out.
//
// Macros: THREADS, and those of the headers.

#include "sm90_attention.cuh"
#include "sm90_mla_schedule.cuh"

namespace attention {

constexpr int PIECES = LATENT / 8;  // the 16-byte pieces in one row

// Eight values, summed over some parts with weights relative to `best`.
struct Sum {
  float best = NO_SCORE, total = 0, values[8] = {};

  INLINE void add(const Sum& other) {
    const float top = fmaxf(best, other.best), own = power_of_two(best - top), others = power_of_two(other.best - top);
    best = top, total = total * own + other.total * others;
#pragma unroll
    for (int i = 0; i < 8; ++i) values[i] = values[i] * own + other.values[i] * others;
  }

  INLINE Sum of_lane_at(int distance) const {
    Sum other{__shfl_xor_sync(~0u, best, distance), __shfl_xor_sync(~0u, total, distance)};
#pragma unroll
    for (int i = 0; i < 8; ++i) other.values[i] = __shfl_xor_sync(~0u, values[i], distance);
    return other;
  }

  static INLINE Sum of_part(float weight, uint4 piece) {
    const u32 pairs[4] = {piece.x, piece.y, piece.z, piece.w};
    Sum part{weight, 1};
#pragma unroll
    for (int i = 0; i < 8; ++i) part.values[i] = widen(pairs[i / 2] >> i % 2 * 16);
    return part;
  }

  INLINE uint4 normalized() const {
    const float inverse = inverse_or_zero(total);
    const auto pair = [&](int i) { return round_pair(values[i] * inverse, values[i + 1] * inverse); };
    return {pair(0), pair(2), pair(4), pair(6)};
  }
};

extern "C" __global__ void __launch_bounds__(THREADS, 2)
sm90_mla_merge(uint4* result, const int4* list, const uint4* values, const float* weights, u32* tickets) {
  constexpr int AT_ONCE = 4;
  let_next_kernel_start();
  wait_for_earlier_kernels();
  if (blockIdx.x + threadIdx.x == 0) *tickets = 0;  // for the next launch
  const int4 entry = __ldcg(list + blockIdx.x);
  const Part own{entry.x, entry.y, entry.z, entry.w};
  if (!own.rows) return;

  const int first_block = blockIdx.x / 2 - own.index * TEAM, pieces = own.rows * PIECES;
  const int start = pieces * own.index / own.count, stop = pieces * (own.index + 1) / own.count;
  int ways = 1;  // lanes that share a piece's parts: as many as would be idle otherwise
  while (ways < 16 && 2 * ways * (stop - start) <= THREADS) ways *= 2;
  const int lane = threadIdx.x % 32, abreast = 32 / ways, way = lane / abreast;

  for (int first = start + threadIdx.x / 32 * abreast; first < stop; first += THREADS / 32 * abreast) {
    const int piece = first + lane % abreast;
    Sum sum;
    for (int index = way; index < own.count && piece < stop; index += AT_ONCE * ways) {
      float weight[AT_ONCE];
      uint4 part[AT_ONCE];
#pragma unroll
      for (int i = 0; i < AT_ONCE; ++i) {
        const int which = index + i * ways, slot = slot_of(first_block + which * TEAM, which == 0);
        weight[i] = which < own.count ? __ldcg(weights + slot * ROWS + piece / PIECES) : minus_infinity();
        part[i] = which < own.count ? __ldcg(values + slot * ROWS * PIECES + piece) : uint4{};
      }
#pragma unroll
      for (int i = 0; i < AT_ONCE; ++i) sum.add(Sum::of_part(weight[i], part[i]));
    }
    for (int distance = abreast; distance < 32; distance *= 2) sum.add(sum.of_lane_at(distance));
    if (way == 0 && piece < stop) result[i64(own.row) * PIECES + piece] = sum.normalized();
  }
}

}  // namespace attention
