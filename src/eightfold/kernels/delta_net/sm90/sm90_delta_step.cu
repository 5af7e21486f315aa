// Gated DeltaNet between its projections, for sequences of one or a few tokens: the convolution, the delta rule and
// the gated norm, in one launch.
//
// A block takes one value head of one sequence, and holds its state of 128 x 128 in registers. A warp has 16 of the
// state's columns, so the sums over keys stay within it.
//
// Macros: KEY_HEADS; SHARE (value heads to a key head); TAPS (of the convolution); ONE_ROW (for every sequence, and
// then the state is read before earlier kernels have finished); AHEAD (see `prefetch_state`); QUANTIZED;
// BFLOAT16; L2_EPS.

#include "sm90.cuh"

constexpr int SIZE = 128, THREADS = 256, HEADS = KEY_HEADS * SHARE;
constexpr int KEY_WIDTH = KEY_HEADS * SIZE, VALUE_WIDTH = HEADS * SIZE;
constexpr int CHANNELS = 2 * KEY_WIDTH + VALUE_WIDTH, PROJECTED_WIDTH = CHANNELS + VALUE_WIDTH;
constexpr int OWN_ROWS = 16;  // of the state. A thread has four columns of each
constexpr u32 WHOLE_WARP = ~0u;

// A thread brings two neighbouring values of one part. The gate is not convolved.
enum Part { QUERY, KEY, VALUE, GATE };

struct Shared {
  alignas(16) float inputs[3][SIZE];
  alignas(16) float gates[2][SIZE];  // for even and odd tokens, as the next token's arrive while one warp still reads
  alignas(16) float recalled[SIZE];
};

struct Token {
  u32 pair;
  u16 b, a;
};

INLINE float sigmoid(float x) { return __fdividef(1, 1 + __expf(-x)); }
INLINE float softplus(float x) { return fmaxf(x, 0) + log1pf(__expf(-fabsf(x))); }
INLINE float rounded(float value) { return widen(round_pair(value, 0)); }

// Over the lanes that differ from this one in the bit FIRST or higher.
template <int FIRST>
INLINE float sum_over_lanes(float value) {
#pragma unroll
  for (int distance = FIRST; distance < 32; distance *= 2) value += __shfl_xor_sync(WHOLE_WARP, value, distance);
  return value;
}

// Four neighbouring rows at a time, so that a thread reads their q and k in one piece.
INLINE int row_of_state(int index, int lane) { return index / 4 * 32 + lane / 4 * 4 + index % 4; }

// Moves `window` on by one token, and returns SiLU of the convolution.
INLINE float2 convolve(u32 (&window)[TAPS], const u32 (&weights)[TAPS], u32 pair) {
  window[TAPS - 1] = pair;
  float low = 0, high = 0;
#pragma unroll
  for (int tap = 0; tap < TAPS; ++tap) {
    low += widen(window[tap]) * widen(weights[tap]);
    high += widen(window[tap] >> 16) * widen(weights[tap] >> 16);
    if (tap + 1 < TAPS) window[tap] = window[tap + 1];
  }
  return {rounded(low * sigmoid(low)), rounded(high * sigmoid(high))};
}

// One token's update. All its sums are over the old state and the unscaled q and k, so none waits for another.
INLINE void apply_rule(float (&state)[OWN_ROWS][4], Shared& shared, float strength, float kept, int column, int lane) {
  float qq = 0, kk = 0, qk = 0, q_state[4] = {}, k_state[4] = {};
#pragma unroll
  for (int i = 0; i < OWN_ROWS; ++i) {
    const float q = shared.inputs[QUERY][row_of_state(i, lane)], k = shared.inputs[KEY][row_of_state(i, lane)];
    qq += q * q, kk += k * k, qk += q * k;
#pragma unroll
    for (int j = 0; j < 4; ++j) q_state[j] += q * state[i][j], k_state[j] += k * state[i][j];
  }
  const float q_scale = rsqrtf((sum_over_lanes<4>(qq) + L2_EPS) * SIZE), k_scale = rsqrtf(sum_over_lanes<4>(kk) + L2_EPS);
  qk = sum_over_lanes<4>(qk);

  float updates[4];
#pragma unroll
  for (int j = 0; j < 4; ++j) {
    const float expected = kept * k_scale * sum_over_lanes<4>(k_state[j]);
    updates[j] = k_scale * strength * (shared.inputs[VALUE][column + j] - expected);
    const float recalled = q_scale * (kept * sum_over_lanes<4>(q_state[j]) + qk * updates[j]);
    if (lane < 4) shared.recalled[column + j] = rounded(recalled);
  }
#pragma unroll
  for (int i = 0; i < OWN_ROWS; ++i) {
    const float k = shared.inputs[KEY][row_of_state(i, lane)];
#pragma unroll
    for (int j = 0; j < 4; ++j) state[i][j] = kept * state[i][j] + k * updates[j];
  }
}

// One warp norms and gates the head, which is group `group` of `out`.
INLINE void store_head(const float* recalled, const float* gates, const float* norm, float eps, void* out,
                       float* out_scales, i64 group, int lane) {
  float values[4], squares = 0, largest = 0;
#pragma unroll
  for (int j = 0; j < 4; ++j) squares += recalled[4 * lane + j] * recalled[4 * lane + j];
  const float shrink = rsqrtf(sum_over_lanes<1>(squares) / SIZE + eps);
#pragma unroll
  for (int j = 0; j < 4; ++j) {
    const float gate = gates[4 * lane + j];
    values[j] = rounded(recalled[4 * lane + j] * shrink * norm[4 * lane + j] * (gate * sigmoid(gate)));
    largest = larger_or_nan(largest, fabsf(values[j]));
  }
  if (!QUANTIZED) {
    static_cast<uint2*>(out)[32 * group + lane] = {round_pair(values[0], values[1]), round_pair(values[2], values[3])};
    return;
  }
#pragma unroll
  for (int distance = 1; distance < 32; distance *= 2)
    largest = larger_or_nan(largest, __shfl_xor_sync(WHOLE_WARP, largest, distance));
  const float scale = group_scale(largest), inverse = 1 / scale;
  const u32 low = encode_pair(values[0] * inverse, values[1] * inverse);
  const u32 high = encode_pair(values[2] * inverse, values[3] * inverse);
  static_cast<u32*>(out)[32 * group + lane] = low | high << 16;
  if (lane == 0) out_scales[group] = scale;
}

// A block is too slow from its first load to its last store to keep memory busy. So it also brings into L2 the state of
// the block that starts AHEAD later.
INLINE void prefetch_state(const float* matrices, const int* sources) {
  constexpr int PIECE = SIZE * SIZE / (THREADS / 32);  // for each warp
  const u32 block = blockIdx.x + AHEAD;
  if (threadIdx.x % 32 || block >= gridDim.x) return;
  const i64 source = sources[block / HEADS];
  if (source < 0) return;
  const float* piece = matrices + (source * HEADS + block % HEADS) * SIZE * SIZE + threadIdx.x / 32 * PIECE;
  asm volatile("cp.async.bulk.prefetch.L2.global [%0], %1;" ::"l"(piece), "n"(4 * PIECE));
}

extern "C" __global__ void __launch_bounds__(THREADS, 2)
    sm90_delta_step(const u16* projected, const u16* conv, u16* history, const u16* ba, const float* rates,
                    const float* biases, float* matrices, const float* norm, const int* query_start, const int* sources,
                    const int* targets, void* out, float* out_scales, u32* arrivals, float eps) {
  __shared__ Shared shared;
  __shared__ float norm_weights[SIZE];
  const int sequence = blockIdx.x / HEADS, head = blockIdx.x % HEADS, lane = threadIdx.x % 32;
  const int part = threadIdx.x / (SIZE / 2), in_part = threadIdx.x % (SIZE / 2) * 2;
  const int channel = in_part + (part < VALUE ? part * KEY_WIDTH + head / SHARE * SIZE
                                              : 2 * KEY_WIDTH + (part - VALUE) * VALUE_WIDTH + head * SIZE);
  const int column = threadIdx.x / 32 * 16 + lane % 4 * 4;
  const auto state_in = [&](i64 page, int index) {
    return reinterpret_cast<float4*>(matrices + ((page * HEADS + head) * SIZE + row_of_state(index, lane)) * SIZE + column);
  };
  const auto history_in = [&](i64 page, int age) {
    return reinterpret_cast<u32*>(history + (page * (TAPS - 1) + age) * CHANNELS + channel);
  };
  const auto load_token = [&](i64 row) {
    const u32 pair = *reinterpret_cast<const u32*>(projected + row * PROJECTED_WIDTH + channel);
    return Token{pair, ba[2 * row * HEADS + head], ba[(2 * row + 1) * HEADS + head]};
  };
  let_next_kernel_start();

  if (!ONE_ROW) wait_for_earlier_kernels();
  const int source = sources[sequence], target = targets[sequence];
  const int first_row = ONE_ROW ? sequence : query_start[sequence];
  const int stop_row = ONE_ROW ? sequence + 1 : query_start[sequence + 1];
  if (first_row == stop_row) return;

  u32 weights[TAPS] = {}, window[TAPS] = {};
#pragma unroll
  for (int tap = 0; tap < TAPS && part != GATE; ++tap) {
    weights[tap] = *reinterpret_cast<const u32*>(conv + tap * CHANNELS + channel);
    if (source >= 0 && tap + 1 < TAPS) window[tap] = *history_in(source, tap);
  }
  const float rate = rates[head], bias = biases[head], norm_weight = norm[threadIdx.x % SIZE];
  float state[OWN_ROWS][4];
#pragma unroll
  for (int i = 0; i < OWN_ROWS; ++i) {
    // The state is read once, and must not push activations out of L2.
    const float4 four = source >= 0 ? __ldcs(state_in(source, i)) : float4{};
    state[i][0] = four.x, state[i][1] = four.y, state[i][2] = four.z, state[i][3] = four.w;
  }
  prefetch_state(matrices, sources);
  if (ONE_ROW) wait_for_earlier_kernels();

  Token next = load_token(first_row);
  if (threadIdx.x < SIZE) norm_weights[threadIdx.x] = norm_weight;
  u32 earlier_readers = 0;  // of this key head's history. Only the last thread counts them
#pragma unroll 1
  for (int row = first_row; row < stop_row; ++row) {
    const Token token = next;
    if (row + 1 < stop_row) next = load_token(row + 1);
    float* gates = shared.gates[row % 2];
    if (part == GATE)
      *reinterpret_cast<float2*>(gates + in_part) = {widen(token.pair), widen(token.pair >> 16)};
    else
      *reinterpret_cast<float2*>(shared.inputs[part] + in_part) = convolve(window, weights, token.pair);
    const float strength = sigmoid(widen(token.b)), kept = __expf(-rate * softplus(widen(token.a) + bias));
    __syncthreads();
    if (SHARE > 1 && row == first_row && threadIdx.x == THREADS - 1)
      earlier_readers = atomicInc(arrivals + blockIdx.x / SHARE, SHARE - 1);  // it wraps to zero for the next launch
    apply_rule(state, shared, strength, kept, column, lane);
    __syncthreads();
    if (threadIdx.x < 32) store_head(shared.recalled, gates, norm_weights, eps, out, out_scales, i64(row) * HEADS + head, lane);
  }

#pragma unroll
  for (int i = 0; i < OWN_ROWS && target >= 0; ++i)
    __stcs(state_in(target, i), float4{state[i][0], state[i][1], state[i][2], state[i][3]});
  // The target may be the source. So of the blocks that share q and k, only the last to read their history writes it.
  const bool read_last = SHARE == 1 || __syncthreads_or(earlier_readers == SHARE - 1);
  const bool writes_history = target >= 0 && (part == VALUE || (part < VALUE && read_last));
#pragma unroll
  for (int age = 0; age < TAPS - 1 && writes_history; ++age) *history_in(target, age) = window[age];
}
