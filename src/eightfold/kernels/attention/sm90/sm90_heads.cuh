// Brings the heads of a decoding token into shared memory, a row each: the queries that share one KV head, and
// if they come straight from the projection, that head's key and value, with qk-norm and rope applied on the way.
//
// Macros: ROPE (0 if the queries are ready; 1 to rotate the two halves; 2 to rotate adjacent pairs); ROTARY (how many
// of a head's first values it rotates); QK_NORM; VALUE_NORM (without a weight); WARPS; TOKENS (the most
// whose queries are brought together, one token's after another's; 1 with ROPE).

namespace attention {

static_assert(TOKENS == 1 || !ROPE);
constexpr int QUERIES = TOKENS * SHARE;
constexpr int HEAD_ROWS = QUERIES + (ROPE ? 2 : 0), HEAD_ROW_BYTES = 2 * SIZE + 16;  // padded in place of a swizzle

struct Projection {
  const u16 *heads, *q_weight, *k_weight;
  const float* cos_sin;
  float eps;
};

// A thread's part of a row: two pieces, which hold PAIRS pairs that rope rotates.
class HeadPart {
  static constexpr int LANES = 16 * HEAD_ROWS <= 32 * WARPS ? 16 : 8, PAIRS = SIZE / 2 / LANES;
  static_assert(LANES * HEAD_ROWS <= 32 * WARPS && ROTARY % (2 * PAIRS) == 0);
  static constexpr int ROTATING_LANES = ROTARY / 2 / PAIRS;

  template <class T, int COUNT>
  struct alignas(sizeof(T) * COUNT > 16 ? 16 : sizeof(T) * COUNT) Vector {
    T at[COUNT];
  };
  using Piece = Vector<u32, PAIRS / 2>;
  using Angles = Vector<float, PAIRS>;

  const int row = threadIdx.x / LANES, member = threadIdx.x % LANES;
  const u16* source;
  Piece weights[2];
  Angles cos, sin;

  INLINE bool is_rotary() const { return ROTARY == SIZE || member < ROTATING_LANES; }
  INLINE bool is_normed_value() const { return VALUE_NORM && row > SHARE; }

  INLINE int start_of(int piece) const {
    return ROPE == 1 && is_rotary() ? piece * ROTARY / 2 + member * PAIRS : (2 * member + piece) * PAIRS;
  }

  static INLINE float value_in(const Piece (&pieces)[2], int i) {
    return widen(pieces[i / PAIRS].at[i % PAIRS / 2] >> i % 2 * 16);
  }

  INLINE void norm_and_turn(Piece (&pieces)[2], float eps) const {
    float values[2 * PAIRS], squares = 0;
#pragma unroll
    for (int i = 0; i < 2 * PAIRS; ++i) values[i] = value_in(pieces, i), squares += values[i] * values[i];
    if (QK_NORM) {
      const float shrink = rsqrtf(sum_across<1, LANES / 2>(squares) / SIZE + eps);
#pragma unroll
      for (int i = 0; i < 2 * PAIRS; ++i) values[i] *= shrink * (is_normed_value() ? 1 : value_in(weights, i));
    }
#pragma unroll
    for (int i = 0; i < PAIRS; ++i) {
      if (!is_rotary() || is_normed_value()) continue;
      float &low = values[ROPE == 1 ? i : 2 * i], &high = values[ROPE == 1 ? PAIRS + i : 2 * i + 1];
      // No fused multiply-adds. Some models' keys are so large that rounding one the other way would move its score.
      const float turned = __fmul_rn(low, cos.at[i]) - __fmul_rn(high, sin.at[i]);
      high = __fmul_rn(high, cos.at[i]) + __fmul_rn(low, sin.at[i]), low = turned;
    }
    if (!VALUE_NORM && row > SHARE) return;  // the value stays as it is
#pragma unroll
    for (int i = 0; i < PAIRS; ++i)
      pieces[2 * i / PAIRS].at[i % (PAIRS / 2)] = round_pair(values[2 * i], values[2 * i + 1]);
  }

 public:
  // Reads only constants, so it may come before the wait for earlier kernels.
  INLINE HeadPart(const Projection& p, int token, int tokens, int kv_head, int position) {
    constexpr int HEADS = KV_HEADS * SHARE;
    int head = row < SHARE ? kv_head * SHARE + row : HEADS + (row - SHARE) * KV_HEADS + kv_head;
    if (TOKENS > 1) head = min(row / SHARE, tokens - 1) * HEADS + kv_head * SHARE + row % SHARE;
    source = p.heads + (i64(token) * KV_HEADS * (HEAD_ROWS / TOKENS) + head) * SIZE;
    if (ROPE) {
      const int own = is_rotary() ? member : 0;
      const Angles* angles = reinterpret_cast<const Angles*>(p.cos_sin + i64(position) * ROTARY) + own;
      cos = angles[0], sin = angles[ROTATING_LANES];
    }
#pragma unroll
    for (int i = 0; QK_NORM && i < 2; ++i)
      weights[i] = *reinterpret_cast<const Piece*>((row < SHARE ? p.q_weight : p.k_weight) + start_of(i));
  }

  INLINE void move_to(u8* rows, float eps) const {
    Piece pieces[2] = {};
#pragma unroll
    for (int i = 0; i < 2; ++i)
      if (row < HEAD_ROWS) pieces[i] = *reinterpret_cast<const Piece*>(source + start_of(i));
    if (ROPE) norm_and_turn(pieces, eps);
#pragma unroll
    for (int i = 0; i < 2; ++i)
      if (row < HEAD_ROWS) *reinterpret_cast<Piece*>(rows + row * HEAD_ROW_BYTES + 2 * start_of(i)) = pieces[i];
  }
};

}  // namespace attention
