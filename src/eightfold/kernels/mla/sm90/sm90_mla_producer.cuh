// The MLA kernel's shared memory, and the warpgroup that fills it. Warp w brings rows 16 w to 16 w + 15 of
// everything, which is one page of each run.

namespace attention {

// A tile's queries and a run's keys lie alike, under the 128-byte swizzle: the latents as
// [8 groups of rows][8 x 64 dimensions][8 rows][128 bytes], and then the rotary parts as [64 rows][128 bytes].
constexpr int GROUP_BYTES = 8 * 2 * LATENT, PAGE_BYTES = 2 * GROUP_BYTES, ROTARY_PAGE_BYTES = PAGE * 2 * ROTARY;
constexpr int ROTARIES = 8 * GROUP_BYTES, STAGE_BYTES = ROTARIES + 4 * ROTARY_PAGE_BYTES;

constexpr int QUERIES = 0, STAGES = STAGE_BYTES, OUT_ROWS = STAGES + 2 * STAGE_BYTES, NOTES = OUT_ROWS + 8 * 1024;
constexpr int TILE = NOTES + 2 * 512;
constexpr int FULL = TILE + 32, WEIGHED = FULL + 16, EMPTY = WEIGHED + 16, TILE_FULL = EMPTY + 16;
constexpr int TILE_EMPTY = TILE_FULL + 8, TICKETS = TILE_EMPTY + 8;

// One of the two stages, which take turns.
struct Stage {
  u32 turn = 0;

  INLINE u32 rows() const { return STAGES + turn % 2 * STAGE_BYTES; }
  INLINE u32 barrier(u32 kind) const { return kind + turn % 2 * 8; }
  INLINE u32 parity() const { return turn / 2 % 2; }
};

struct Maps {
  const TensorMap &rotaries, &latents;
};

struct Cache {
  const u8 *rotaries, *latents;
};

// A page of an e4m3 cache on its way through registers. Eight neighbouring lanes take 64 codes of each of two keys,
// which widen to eight pieces in different banks.
class PageOfCodes {
  uint4 latents[PAGE], rotaries[2];

  static INLINE uint4 read(const u8* codes, bool exists) {
    return exists ? __ldcg(reinterpret_cast<const uint4*>(codes)) : uint4{};
  }

 public:
  // Keys from `used` on are not read, and become zero.
  INLINE PageOfCodes(const Cache& cache, int page, int used, int lane) {
    const int odd = lane / 4 % 2;
    const u8* first = cache.latents + (i64(page) * PAGE + odd) * LATENT + lane / 8 * 64 + lane % 4 * 16;
#pragma unroll
    for (int i = 0; i < PAGE; ++i) latents[i] = read(first + i / 2 * 2 * LATENT + i % 2 * 256, i / 2 * 2 < used - odd);
#pragma unroll
    for (int i = 0; i < 2; ++i)
      rotaries[i] = read(cache.rotaries + i64(page) * PAGE * ROTARY + 512 * i + 16 * lane, 8 * i + lane / 4 < used);
  }

  INLINE void widen_into(u32 rows, int warp, int lane) const {
    const u32 first = rows + warp * PAGE_BYTES + lane / 8 * 1024 + swizzled(lane / 4 % 2, lane % 4 * 2);
#pragma unroll
    for (int i = 0; i < PAGE; ++i)
      widen_to((first ^ swizzled(i / 2 % 4 * 2, 0)) + i / 8 * GROUP_BYTES + i % 2 * 4096, latents[i]);
#pragma unroll
    for (int i = 0; i < 2; ++i)
      widen_to(rows + ROTARIES + swizzled(PAGE * warp + 8 * i + lane / 4, lane % 4 * 2), rotaries[i]);
  }
};

class Producer {
  const Maps query_maps, cache_maps;
  const Cache cache;
  const u32 base;
  const int warp, lane;

  Stage stage;
  u32 tile_parity = 1;

  // This warp's 16 rows, from group `group` of 8 on.
  INLINE void request(u32 rows, const Maps& maps, int group, u32 barrier) const {
    arrive_expecting(barrier, PAGE_BYTES + ROTARY_PAGE_BYTES);
    load_box_4d(base + rows + warp * PAGE_BYTES, maps.latents, 0, 0, 0, group, barrier);
    load_box_4d(base + rows + ROTARIES + warp * ROTARY_PAGE_BYTES, maps.rotaries, 0, 0, 0, group, barrier);
  }

  INLINE void announce(const Tile& tile) {
    wait_barrier(base + TILE_EMPTY, tile_parity);
    tile_parity ^= 1;
    __syncwarp();
    if (lane > 0) return;
    if (warp == 0) shared_at<Tile>(TILE) = tile;
    if (PAGE * warp < tile.rows)
      request(QUERIES, query_maps, tile.row / 8 + 2 * warp, base + TILE_FULL);
    else
      arrive(base + TILE_FULL);
  }

  INLINE void wait_until_empty() const { wait_barrier(base + stage.barrier(EMPTY), stage.parity() ^ 1); }

  INLINE void fill(int page, int used) {
    if constexpr (FP8_CACHE) {
      const PageOfCodes codes(cache, page, used, lane);
      wait_until_empty();
      codes.widen_into(stage.rows(), warp, lane);
      fence_async_proxy();
      __syncwarp();
      if (lane == 0) arrive(base + stage.barrier(FULL));
    } else {
      wait_until_empty();
      __syncwarp();
      if (lane == 0) request(stage.rows(), cache_maps, 2 * page, base + stage.barrier(FULL));
    }
    ++stage.turn;
  }

  // Two stages cover memory's latency. Prefetching later pages into L2 takes up to a quarter more time.
  INLINE void bring(const Tile& tile, const int* pages) {
    const auto page_at = [&](int key) { return key < tile.end_key ? read_batch(pages + key / PAGE) : NO_PAGE; };
    int key = tile.key + PAGE * warp, page = page_at(key);
    wait_for_earlier_kernels();
    announce(tile);
#pragma unroll 1
    for (int run = 0; run < tile.runs; ++run, key += KEYS) {
      const int next_page = page_at(key + KEYS);
      fill(page, tile.end_key - key);
      page = next_page;
    }
  }

  // One thread draws the ticket for all. It alternates between two locations, so one barrier is enough.
  INLINE int draw_ticket(u32* counter) const {
    int& ticket = shared_at<int>(TICKETS + 4 * tile_parity);
    if (threadIdx.x == 0) ticket = gridDim.x + atomicAdd(counter, 1);
    asm volatile("bar.sync 2, 128;" ::: "memory");
    return ticket;
  }

 public:
  INLINE Producer(const Maps& query_maps, const Maps& cache_maps, const Cache& cache, u32 base, int warp, int lane)
      : query_maps(query_maps), cache_maps(cache_maps), cache(cache), base(base), warp(warp), lane(lane) {}

  INLINE void run(const Batch& batch, Part* list, u32* counter) {
    const int own_slot = slot_of(blockIdx.x, threadIdx.x);
    bool must_list = threadIdx.x < 2;
    for_split_tiles(batch, lane, [&](const Tile& tile, const int* pages, const Part& part) {
      if (must_list && tile.slot == own_slot) {
        wait_for_earlier_kernels();
        list[own_slot] = part, must_list = false;
      }
      bring(tile, pages);
    });

    Cursor<false> whole(batch, lane);
    for (int ticket = blockIdx.x, place; whole.reaches(ticket); ticket = draw_ticket(counter)) {
      const Sequence sequence = whole.sequence_of(ticket, place);
      bring(sequence.tile(sequence.tiles() - 1 - place, 0, sequence.units()), batch.pages + sequence.page_start);
    }
    wait_for_earlier_kernels();
    if (must_list) list[own_slot] = {};
    announce({});
  }
};

}  // namespace attention
