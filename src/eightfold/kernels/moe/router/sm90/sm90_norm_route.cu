// The residual add, the RMS norm, the router and the sort by expert, in one launch that is built for latency.
//
// A cluster takes up to TOKENS tokens, and each of its blocks a SLICE of the columns. A block has its slice of
// the router in registers before the previous kernel has finished. Then the blocks exchange, through shared memory:
//   1. each token's sum of squares, all to all;
//   2. parts of each token's logits, to the one warp that chooses its experts;
//   3. the choices, to one block that sorts them. Several clusters use global memory for this step instead.

#include "cluster_messages.cuh"

constexpr int WARPS = THREADS / 32;
constexpr u32 WHOLE_WARP = ~0u;
constexpr int WIDTH = CLUSTER * SLICE;
constexpr int PIECES = SLICE / 128;            // a half warp holds a token, 128 columns at a time
constexpr int PER_LANE = (EXPERTS + 31) / 32;  // neighbouring experts, while a warp chooses
constexpr int PADDED = 32 * PER_LANE;
constexpr int TILES = PADDED / 16;  // of 16 experts
constexpr int TILES_PER_WARP = (TILES * SPLITS + WARPS - 1) / WARPS;
constexpr int STEPS = SLICE / SPLITS / 32;
constexpr int FRAGMENTS = TILES_PER_WARP * STEPS;     // of 16 experts by 32 columns: 8 registers in each thread
constexpr int HELD = FRAGMENTS <= 20 ? FRAGMENTS : 8;  // a larger router comes from L2 as it is needed
constexpr int PARTS = CLUSTER * SPLITS;
constexpr int SLOTS = (TOKENS + CLUSTER - 1) / CLUSTER;  // the tokens that one block chooses for
constexpr int WORDS = (MOST_TOKENS + 31) / 32;
constexpr bool ONE_CLUSTER = MOST_TOKENS <= TOKENS;

struct Shared {
  uint4 normed[TOKENS][SLICE / 8 + 4];  // the padding puts neighbouring tokens on different banks
  float logits[SLOTS][PARTS][PADDED];
  float squares[TOKENS][CLUSTER];
  u32 takers[WORDS][PADDED];       // a bit for each token that chose the expert
  u32 first_place[WORDS][PADDED];  // where the pairs of those 32 tokens start in the sorted order
  int picked[SLOTS][TOP_K];
  int choices[TOKENS * TOP_K];
  Mailbox for_squares, for_logits, for_choices;
};
static_assert(sizeof(Shared) <= SHARED_MEMORY);

struct Routes {
  int* experts;
  float* weights;
  int* order;
  int* starts;
};

// Eight 16-bit values.
struct alignas(16) Packed {
  u32 pairs[4];

  INLINE float operator[](int i) const { return widen(u16(pairs[i / 2] >> i % 2 * 16)); }
};

// Volatile, so that the compiler does not move the load across the wait for earlier kernels.
INLINE Packed load_packed(const u16* source) {
  Packed v;
  asm volatile("ld.global.L1::no_allocate.v4.u32 {%0, %1, %2, %3}, [%4];"
               : "=r"(v.pairs[0]), "=r"(v.pairs[1]), "=r"(v.pairs[2]), "=r"(v.pairs[3]) : "l"(source));
  return v;
}

INLINE u32 add_pairs(u32 a, u32 b) {
  if (BFLOAT16)
    asm("add.rn.bf16x2 %0, %0, %1;" : "+r"(a) : "r"(b));
  else
    asm("add.rn.f16x2 %0, %0, %1;" : "+r"(a) : "r"(b));
  return a;
}

template <int LANES>
INLINE float sum_over(float value) {
#pragma unroll
  for (int distance = 1; distance < LANES; distance *= 2) value += __shfl_xor_sync(WHOLE_WARP, value, distance);
  return value;
}

// One group of 128 values, eight in each lane of a half warp.
INLINE void store_quantized(const Packed& values, u8* codes, float* scales, bool live) {
  float largest = 0;
#pragma unroll
  for (int i = 0; i < 8; ++i) largest = fmaxf(largest, fabsf(values[i]));
#pragma unroll
  for (int distance = 1; distance < 16; distance *= 2)
    largest = fmaxf(largest, __shfl_xor_sync(WHOLE_WARP, largest, distance));
  const float scale = fmaxf(largest / 448.f, 0x1p-126f), inverse = __frcp_rn(scale);
  auto divided = [&](float value) {  // one correction makes the product a correctly rounded quotient
    const float near = value * inverse;
    return fmaf(fmaf(near, scale, -value), -inverse, near);
  };
  u16 pairs[4];
#pragma unroll
  for (int i = 0; i < 4; ++i)
    asm("cvt.rn.satfinite.e4m3x2.f32 %0, %1, %2;"
        : "=h"(pairs[i]) : "f"(divided(values[2 * i + 1])), "f"(divided(values[2 * i])));
  if (live) *reinterpret_cast<uint2*>(codes) = {pairs[0] | u32(pairs[1]) << 16, pairs[2] | u32(pairs[3]) << 16};
  if (live && threadIdx.x % 16 == 0) *scales = scale;
}

// ---- Logits

// A lane has eight neighbouring columns of two neighbouring experts. That is not the order that mma documents,
// but x is read in the same one, and a sum does not care.
struct Fragment {
  Packed even, odd;
};

INLINE void multiply(float (&sum)[4], const Fragment& w, int half, u32 x_low, u32 x_high) {
#define MMA(TYPES)                                                                                              \
  asm("mma.sync.aligned.m16n8k16.row.col.f32." TYPES ".f32 {%0, %1, %2, %3}, {%4, %5, %6, %7}, {%8, %9}, "      \
      "{%0, %1, %2, %3};"                                                                                       \
      : "+f"(sum[0]), "+f"(sum[1]), "+f"(sum[2]), "+f"(sum[3])                                                  \
      : "r"(w.even.pairs[2 * half]), "r"(w.odd.pairs[2 * half]), "r"(w.even.pairs[2 * half + 1]),               \
        "r"(w.odd.pairs[2 * half + 1]), "r"(x_low), "r"(x_high))
  if (BFLOAT16)
    MMA("bf16.bf16");
  else
    MMA("f16.f16");
}

// ---- One token's choice, by one warp

// Unsigned numbers in the order of the floats, for `redux`. A NaN ranks as LOWEST_SCORE; 0 is below them all.
INLINE u32 as_key(float score) {
  const u32 bits = __float_as_uint(fmaxf(score, LOWEST_SCORE));
  return bits ^ (int(bits) >> 31 | 0x80000000);
}

INLINE float from_key(u32 key) { return __uint_as_float(key ^ (int(~key) >> 31 | 0x80000000)); }

INLINE void sort_descending(u32 (&keys)[PER_LANE]) {
#pragma unroll
  for (int pass = 0; pass < PER_LANE; ++pass)
#pragma unroll
    for (int i = pass % 2; i + 1 < PER_LANE; i += 2) {
      const u32 lesser = min(keys[i], keys[i + 1]);
      keys[i] = max(keys[i], keys[i + 1]), keys[i + 1] = lesser;
    }
}

// Where each of the sorted keys came from, in four bits each. Ties go to the first.
INLINE u32 origins_when_sorted(const u32 (&keys)[PER_LANE]) {
  u32 origins = 0;
#pragma unroll
  for (int i = 1; i < PER_LANE; ++i) {
    int ahead = 0;
#pragma unroll
    for (int j = 0; j < PER_LANE; ++j) ahead += j < i ? keys[j] >= keys[i] : keys[j] > keys[i];
    origins |= i << 4 * ahead;
  }
  return origins;
}

INLINE bool in_kept_group(u32 best, u32 second, int lane) {
  constexpr int LANES = (EXPERTS / GROUPS + PER_LANE - 1) / PER_LANE;
#pragma unroll
  for (int distance = 1; distance < LANES; distance *= 2) {
    const u32 other = __shfl_xor_sync(WHOLE_WARP, best, distance);
    second = max(max(second, __shfl_xor_sync(WHOLE_WARP, second, distance)), min(best, other));
    best = max(best, other);
  }
  const float merit = from_key(best) + from_key(second);
  int ahead = 0;
#pragma unroll
  for (int group = 0; group < GROUPS; ++group) {
    const float other = __shfl_sync(WHOLE_WARP, merit, group * LANES);
    ahead += other > merit || (other == merit && group < lane / LANES);
  }
  return ahead < KEPT_GROUPS;
}

// Lists the best experts in `picked`. Lane j returns the weight of the j-th. `scratch` is the warp's own.
INLINE float choose(const float (&logits)[PER_LANE], const float (&bias)[PER_LANE], int* picked, float* scratch) {
  const int lane = threadIdx.x % 32;
  auto exists = [&](int i) { return EXPERTS == PADDED || lane * PER_LANE + i < EXPERTS; };
  float top = LOWEST_SCORE, activated[PER_LANE], all = 0;
#pragma unroll
  for (int i = 0; i < PER_LANE; ++i) top = exists(i) ? fmaxf(top, logits[i]) : top;
  if (!SIGMOID) top = from_key(__reduce_max_sync(WHOLE_WARP, as_key(top)));
#pragma unroll
  for (int i = 0; i < PER_LANE; ++i) {
    activated[i] = SIGMOID ? __fdividef(1, 1 + __expf(-logits[i])) : __expf(logits[i] - top);
    all += exists(i) ? activated[i] : 0;
  }
  // Normalizing the chosen weights cancels the softmax's denominator.
  const float shrink = SIGMOID || (NORMALIZE && !HAS_BIAS) ? 1 : __fdividef(1, sum_over<32>(all));
  u32 keys[PER_LANE];
#pragma unroll
  for (int i = 0; i < PER_LANE; ++i) {
    scratch[lane * PER_LANE + i] = activated[i] *= shrink;
    keys[i] = exists(i) ? as_key(HAS_BIAS ? activated[i] + bias[i] : logits[i]) : 0;
  }

  // Each lane keeps a sorted queue, so that a round only has to compare the heads.
  u32 origins = origins_when_sorted(keys);
  sort_descending(keys);
  if (GROUPS > 1 && !in_kept_group(keys[0], PER_LANE > 1 ? keys[1 % PER_LANE] : 0, lane)) keys[0] = 0;
  const u32 own_bit = 1u << lane, up_to_own = 2 * own_bit - 1;
#pragma unroll
  for (int place = 0; place < TOP_K; ++place) {
    const u32 tied = __ballot_sync(WHOLE_WARP, keys[0] == __reduce_max_sync(WHOLE_WARP, keys[0]));
    const bool wins = (tied & up_to_own) == own_bit;
#pragma unroll
    for (int i = 0; i < PER_LANE; ++i) keys[i] = !wins ? keys[i] : i + 1 < PER_LANE ? keys[(i + 1) % PER_LANE] : 0;
    if (wins) picked[place] = lane * PER_LANE + origins % 16;
    origins = wins ? origins / 16 : origins;
  }
  __syncwarp();

  const float weight = lane < TOP_K ? scratch[picked[lane]] : 0;
  return NORMALIZE ? weight * __fdividef(FACTOR, sum_over<TOP_K>(weight) + 1e-20f) : weight * FACTOR;
}

// ---- The sort

// A lone token needs no third exchange: the warp that chose its experts also sorts them.
INLINE void sort_one_token(const int* picked, const Routes& routes) {
  const int lane = threadIdx.x % 32;
  auto picked_below = [&](int expert) {
    int count = 0;
#pragma unroll
    for (int place = 0; place < TOP_K; ++place) count += picked[place] < expert;
    return count;
  };
  int starts[PER_LANE];
#pragma unroll
  for (int i = 0; i < PER_LANE; ++i) starts[i] = picked_below(32 * i + lane + 1);
  if (lane < TOP_K) routes.order[picked_below(picked[lane])] = lane;
#pragma unroll
  for (int i = 0; i < PER_LANE; ++i)
    if (32 * i + lane < EXPERTS) routes.starts[32 * i + lane + 1] = starts[i];
  if (lane == 0) routes.starts[0] = 0;
}

// A whole block runs this. A token takes an expert once at most, so a pair's place is a count of bits.
INLINE void sort_pairs(Shared& shared, const Routes& routes, int pairs) {
  constexpr int ROUNDS = (MOST_TOKENS * TOP_K + THREADS - 1) / THREADS;
  int experts[ROUNDS];
#pragma unroll
  for (int round = 0; round < ROUNDS; ++round) {
    const int pair = min(round * THREADS + int(threadIdx.x), pairs - 1);
    experts[round] = ONE_CLUSTER ? shared.choices[pair] : __ldcg(routes.experts + pair);
  }
#pragma unroll
  for (int round = 0; round < ROUNDS; ++round) {
    const u32 pair = round * THREADS + threadIdx.x, token = pair / TOP_K;
    if (pair < pairs) atomicOr(&shared.takers[token / 32][experts[round]], 1u << token % 32);
  }
  __syncthreads();

  if (const int lane = threadIdx.x; lane < 32) {
    int counts[PER_LANE][WORDS], own = 0;
#pragma unroll
    for (int i = 0; i < PER_LANE; ++i)
#pragma unroll
      for (int word = 0; word < WORDS; ++word)
        own += counts[i][word] = __popc(shared.takers[word][lane * PER_LANE + i]);
    int place = own;
#pragma unroll
    for (int distance = 1; distance < 32; distance *= 2) {
      const int before = __shfl_up_sync(WHOLE_WARP, place, distance);
      if (lane >= distance) place += before;
    }
    place -= own;
#pragma unroll
    for (int i = 0; i < PER_LANE; ++i) {
      if (lane * PER_LANE + i < EXPERTS) routes.starts[lane * PER_LANE + i] = place;
#pragma unroll
      for (int word = 0; word < WORDS; ++word) {
        shared.first_place[word][lane * PER_LANE + i] = place;
        place += counts[i][word];
      }
    }
    if (lane == 0) routes.starts[EXPERTS] = pairs;
  }
  __syncthreads();

#pragma unroll
  for (int round = 0; round < ROUNDS; ++round) {
    const u32 pair = round * THREADS + threadIdx.x, token = pair / TOP_K;
    if (pair < pairs) {
      const u32 earlier = shared.takers[token / 32][experts[round]] & ((1u << token % 32) - 1);
      routes.order[shared.first_place[token / 32][experts[round]] + __popc(earlier)] = pair;
    }
  }
}

// True in the last block of the grid to get here, which may then read what the others stored.
INLINE bool is_last_to_arrive(u32* counter) {
  __syncthreads();
  u32 before = 0;
  if (threadIdx.x == 0)  // it wraps to zero, ready for the next launch
    asm volatile("atom.acq_rel.gpu.global.inc.u32 %0, [%1], %2;"
                 : "=r"(before) : "l"(counter), "r"(gridDim.x - 1) : "memory");
  return __syncthreads_or(threadIdx.x == 0 && before == gridDim.x - 1);
}

// A small router takes half of an SM's registers at most, which leaves room for a GEMM's block.
extern "C" __global__ void __launch_bounds__(THREADS, FRAGMENTS <= 8 && PIECES <= 2 ? 2 : 1)
    sm90_norm_route(const u16* x, const u16* residual, const u16* norm, const u16* router, const float* bias,
                    u16* normed, u16* total, u8* codes, float* scales, int* experts, float* weights, int* order,
                    int* starts, u32* arrivals, i64 all_tokens, float eps) {
  extern __shared__ uint4 memory[];
  Shared& shared = *reinterpret_cast<Shared*>(memory);
  const Routes routes{experts, weights, order, starts};
  const int warp = __shfl_sync(WHOLE_WARP, threadIdx.x / 32, 0), lane = threadIdx.x % 32;
  const int block = blockIdx.x % CLUSTER, first_token = blockIdx.x / CLUSTER * TOKENS;
  const int tokens = min(int(all_tokens) - first_token, TOKENS);
  const int own_tokens = (tokens - block + CLUSTER - 1) / CLUSTER;  // block b chooses for b, b + CLUSTER, ...
  let_next_kernel_start();

  if (threadIdx.x == 0) {
    shared.for_squares.expect(4 * tokens * CLUSTER);
    shared.for_logits.expect(4 * own_tokens * PARTS * PADDED);
    shared.for_choices.expect(4 * tokens * TOP_K);
  }
  if (threadIdx.x < PADDED)
    for (auto& takers : shared.takers) takers[threadIdx.x] = 0;
  Mailbox::announce_open();

  // ---- Weights, which need not wait
  const int split = warp % SPLITS;
  auto first_expert = [&](int tile) { return (tile * WARPS + warp) / SPLITS * 16 + lane / 4 * 2; };
  auto router_at = [&](int fragment, int odd) {
    const int expert = min(first_expert(fragment / STEPS) + odd, EXPERTS - 1);
    return router + expert * WIDTH + block * SLICE + 32 * (split * STEPS + fragment % STEPS) + lane % 4 * 8;
  };
  auto load_fragment = [&](int i) { return Fragment{load_packed(router_at(i, 0)), load_packed(router_at(i, 1))}; };
  Fragment held[HELD];
#pragma unroll
  for (int i = 0; i < HELD; ++i) held[i] = load_fragment(i);
  if (HELD < FRAGMENTS)
    for (int expert = threadIdx.x; expert < EXPERTS; expert += THREADS)
      asm volatile("cp.async.bulk.prefetch.L2.global [%0], %1;" ::"l"(router + expert * WIDTH + block * SLICE),
                   "r"(2 * SLICE));

  const int token = threadIdx.x / 16, column = block * SLICE + lane % 16 * 8;
  const int at = (first_token + min(token, tokens - 1)) * WIDTH + column;
  const bool live = token < tokens, warp_is_live = 2 * warp < tokens;
  Packed gains[PIECES], values[PIECES];
  float biases[PER_LANE];
#pragma unroll
  for (int piece = 0; piece < PIECES; ++piece) gains[piece] = load_packed(norm + column + 128 * piece);
#pragma unroll
  for (int i = 0; i < PER_LANE; ++i) biases[i] = HAS_BIAS ? bias[min(lane * PER_LANE + i, EXPERTS - 1)] : 0;
  Mailbox::wait_until_all_are_open();
  wait_for_earlier_kernels();

  // ---- The add and the norm
  if (warp_is_live) {
    Packed others[PIECES];
#pragma unroll
    for (int piece = 0; piece < PIECES; ++piece) {
      values[piece] = load_packed(x + at + 128 * piece);
      others[piece] = load_packed(residual + at + 128 * piece);
    }
    float squares[2] = {};
#pragma unroll
    for (int piece = 0; piece < PIECES; ++piece) {
      Packed& sum = values[piece];
#pragma unroll
      for (int i = 0; i < 4; ++i) sum.pairs[i] = add_pairs(sum.pairs[i], others[piece].pairs[i]);
#pragma unroll
      for (int i = 0; i < 8; ++i) squares[i % 2] += sum[i] * sum[i];
    }
    const float own_squares = sum_over<16>(squares[0] + squares[1]);
    if (live && lane % 16 < CLUSTER)
      shared.for_squares.send(lane % 16, &shared.squares[token][block], __float_as_uint(own_squares));
#pragma unroll
    for (int piece = 0; piece < PIECES; ++piece)
      if (live) *reinterpret_cast<Packed*>(total + at + 128 * piece) = values[piece];

    shared.for_squares.receive();
    float all_squares = 0;
#pragma unroll
    for (int other = 0; other < CLUSTER; ++other) all_squares += shared.squares[token][other];
    const float shrink = rsqrtf(all_squares * (1.f / WIDTH) + eps);
#pragma unroll
    for (int piece = 0; piece < PIECES; ++piece) {
      const Packed sum = values[piece];
      auto scaled = [&](int i) { return sum[i] * shrink * gains[piece][i]; };
#pragma unroll
      for (int i = 0; i < 4; ++i) values[piece].pairs[i] = round_pair(scaled(2 * i), scaled(2 * i + 1));
      reinterpret_cast<Packed&>(shared.normed[token][16 * piece + lane % 16]) = values[piece];
      if (live) *reinterpret_cast<Packed*>(normed + at + 128 * piece) = values[piece];
    }
  }
  __syncthreads();

  // ---- This slice's part of the logits
#pragma unroll
  for (int tile = 0; tile < TILES_PER_WARP; ++tile) {
    float sums[TOKENS / 8][2][4] = {};  // two chains, as each mma must wait for the one that it adds to
#pragma unroll
    for (int step = 0; step < STEPS; ++step) {
      const int i = tile * STEPS + step;
      const Fragment w = i < HELD ? held[i < HELD ? i : 0] : load_fragment(i);
#pragma unroll
      for (int eight = 0; eight < TOKENS / 8; ++eight) {
        uint4 row = {};  // every warp reads every token, so shared memory sets the pace here
        if (const int own = 8 * eight + lane / 4; own < tokens)
          row = shared.normed[own][4 * (split * STEPS + step) + lane % 4];
        multiply(sums[eight][0], w, 0, row.x, row.y);
        multiply(sums[eight][1], w, 1, row.z, row.w);
      }
    }
#pragma unroll
    for (int i = 0; i < TOKENS / 4; ++i) {
      const auto& [low, high] = sums[i / 2];
      const u32 owner = i / 2 * 8 + lane % 4 * 2 + i % 2, expert = first_expert(tile);
      if (owner < tokens && expert < PADDED)
        shared.for_logits.send(owner % CLUSTER, &shared.logits[owner / CLUSTER][block * SPLITS + split][expert],
                               low[i % 2] + high[i % 2], low[i % 2 + 2] + high[i % 2 + 2]);
    }
  }

  if (QUANTIZES && warp_is_live)  // while the logits travel
#pragma unroll
    for (int piece = 0; piece < PIECES; ++piece)
      store_quantized(values[piece], codes + at + 128 * piece, scales + at / 128 + piece, live);

  // ---- The choice and the sort
  for (int slot = warp; slot < own_tokens; slot += WARPS) {
    shared.for_logits.receive();
    float logits[PER_LANE] = {};
#pragma unroll
    for (int part = 0; part < PARTS; ++part)
#pragma unroll
      for (int i = 0; i < PER_LANE; ++i) logits[i] += shared.logits[slot][part][lane * PER_LANE + i];
    int* picked = shared.picked[slot];
    const float weight = choose(logits, biases, picked, shared.logits[slot][0]);
    if (const int pair = (first_token + slot * CLUSTER + block) * TOP_K + lane; lane < TOP_K) {
      if (ONE_CLUSTER && tokens > 1) shared.for_choices.send(0, &shared.choices[pair], picked[lane]);
      experts[pair] = picked[lane];
      weights[pair] = weight;
    }
    if (ONE_CLUSTER && tokens == 1) sort_one_token(picked, routes);
  }

  if (ONE_CLUSTER ? block == 0 && tokens > 1 : is_last_to_arrive(arrivals)) {
    if (ONE_CLUSTER) shared.for_choices.receive();
    sort_pairs(shared, routes, int(all_tokens) * TOP_K);
  }
}
