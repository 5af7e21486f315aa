// Which block of the MLA kernel does what. Each block works it out for itself, from the lengths on the device.
//
// A tile is 64 (token, head) pairs of one sequence, and a run is 64 keys.
//
//  - Sequences with few queries are split. A team of blocks takes a group of neighbouring tiles through the same keys
//    at the same time, so that memory is read once for all of them. All groups' runs are laid end to end, and each team
//    takes an equal stretch, however the lengths differ. A group that is cut leaves parts for a second kernel to merge.
//  - The tiles of the other sequences are drawn whole from a counter, each sequence's longest first.
//
// Macros: HEADS; TEAM (the number of blocks in a team).

namespace attention {

constexpr int LATENT = 512, ROTARY = 64, ROWS = 64, KEYS = 64;
constexpr int WHOLE = -1;

struct Tile {
  int row, rows;           // among the step's (token, head) pairs
  int shift;               // from a token's place in the step to its position
  int key, end_key, runs;  // 0 runs marks the end of work
  int slot;                // for its part of a result, or WHOLE
};

// A stretch cuts at most two groups, so a block has two slots. The second is for a part that is its tile's first.
INLINE int slot_of(int block, bool first_part) { return 2 * block + first_part; }

// What a slot holds: part `index` of `count`. A slot that is not in use has no rows.
struct alignas(16) Part {
  int row, rows, index, count;
};

struct Parts {
  u8* values;      // [slots][ROWS][LATENT], normalized like a result
  float* weights;  // [slots][ROWS]: the logarithm of softmax's denominator
};

INLINE int teams() { return gridDim.x / TEAM; }

struct Sequence {
  int start, queries, length, page_start;

  INLINE int tiles() const { return u32(queries * HEADS + ROWS - 1) / ROWS; }
  INLINE int groups() const { return u32(tiles() + TEAM - 1) / TEAM; }

  // What a group costs when split: its runs, and one more for its queries and its result.
  INLINE int units() const { return u32(length + KEYS - 1) / KEYS + 1; }

  // All its groups see about as many keys, and they are too few to keep the card evenly busy.
  INLINE bool is_split() const { return queries <= KEYS + length / 8 && groups() <= 2 * teams(); }

  INLINE Tile tile(int index, int first_run, int end_run) const {
    const int row = start * HEADS + index * ROWS;
    const int rows = min((start + queries) * HEADS - row, ROWS), shift = length - queries - start;
    const int key = first_run * KEYS, end_key = min(end_run * KEYS, (row + rows - 1) / HEADS + shift + 1);
    return {row, rows, shift, key, end_key, max((end_key - key + KEYS - 1) / KEYS, 1), WHOLE};
  }
};

// Maps increasing numbers (of work units if SPLIT, or else of tiles) to their sequences. Each lane holds one of 32.
template <bool SPLIT>
class Cursor {
  const Batch& batch;
  const int lane;
  Sequence own;
  int next_sequence = 0, own_end = 0, end = 0;

  static INLINE int size_of(const Sequence& sequence) {
    if (sequence.is_split() != SPLIT) return 0;
    return SPLIT ? sequence.groups() * sequence.units() : sequence.tiles();
  }

  INLINE void read_sequences() {
    const int index = next_sequence + lane;
    next_sequence += 32;
    own = {};
    if (index < batch.sequences) {
      const int start = read_batch(batch.query_start + index);
      own = {start, read_batch(batch.query_start + index + 1) - start, read_batch(batch.lengths + index),
             read_batch(batch.page_start + index)};
    }
    own_end = end + sum_up_to(lane, size_of(own));
    end = __shfl_sync(~0u, own_end, 31);
  }

 public:
  INLINE Cursor(const Batch& batch, int lane) : batch(batch), lane(lane) {}

  INLINE int count_all() {
    while (next_sequence < batch.sequences) read_sequences();
    const int all = end;
    if (next_sequence > 32) next_sequence = end = 0;
    return all;
  }

  INLINE bool reaches(int number) {
    while (number >= end && next_sequence < batch.sequences) read_sequences();
    return number < end;
  }

  // The sequence of a number that was just reached. `place` is the number's offset within that sequence.
  INLINE Sequence sequence_of(int number, int& place) const {
    const int owner = __ffs(__ballot_sync(~0u, number < own_end)) - 1;
    const auto owners = [&](int value) { return __shfl_sync(~0u, value, owner); };
    place = number - owners(own_end - size_of(own));
    return {owners(own.start), owners(own.queries), owners(own.length), owners(own.page_start)};
  }
};

// Calls visit(tile, pages, part) for each tile of this block.
template <class Visit>
INLINE void for_split_tiles(const Batch& batch, int lane, Visit visit) {
  Cursor<true> cursor(batch, lane);
  const int stretch = max((cursor.count_all() + teams() - 1) / teams(), 1), team = blockIdx.x / TEAM;
  for (int unit = team * stretch, stop = unit + stretch; unit < stop && cursor.reaches(unit);) {
    int place;
    const Sequence sequence = cursor.sequence_of(unit, place);
    const int units = sequence.units(), first = place % units, taken = min(units - first, stop - unit);
    const int first_team = (unit - first) / stretch, last_team = (unit - first + units - 1) / stretch;
    Tile tile = sequence.tile(place / units * TEAM + blockIdx.x % TEAM, first, first + taken);
    if (taken < units) tile.slot = slot_of(blockIdx.x, first == 0);
    const Part part{tile.row, tile.rows, team - first_team, last_team - first_team + 1};
    if (tile.rows > 0) visit(tile, batch.pages + sequence.page_start, part);
    unit += taken;
  }
}

}  // namespace attention
