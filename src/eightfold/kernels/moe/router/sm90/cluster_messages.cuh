// Messages between the blocks of a cluster. Each lands in the receiver's shared memory and is counted on a
// barrier there, so it takes one trip across the cluster; stores and a cluster-wide barrier would take three.

#include "sm90.cuh"

INLINE u32 address_of(const void* shared) { return __cvta_generic_to_shared(shared); }

// A mailbox receives once, and must be told how many bytes to expect.
struct Mailbox {
  u64 barrier;

  INLINE void expect(u32 bytes) {
    init_barrier(address_of(this), 1);
    arrive_expecting(address_of(this), bytes);
  }

  // No block may send until all have opened their mailboxes.
  INLINE static void announce_open() {
    asm volatile("fence.mbarrier_init.release.cluster; barrier.cluster.arrive.relaxed.aligned;" ::: "memory");
  }
  INLINE static void wait_until_all_are_open() { asm volatile("barrier.cluster.wait.aligned;" ::: "memory"); }

  INLINE void send(u32 block, void* target, u32 value) {
    asm volatile("st.async.shared::cluster.mbarrier::complete_tx::bytes.b32 [%0], %1, [%2];"
                 ::"r"(in_block(block, target)), "r"(value), "r"(in_block(block, this)) : "memory");
  }

  INLINE void send(u32 block, void* target, float first, float second) {
    asm volatile("st.async.shared::cluster.mbarrier::complete_tx::bytes.v2.f32 [%0], {%1, %2}, [%3];"
                 ::"r"(in_block(block, target)), "f"(first), "f"(second), "r"(in_block(block, this)) : "memory");
  }

  INLINE void receive() {
    asm volatile(
        "{ .reg .pred done;\n"
        "again: mbarrier.try_wait.parity.acquire.cluster.shared::cta.b64 done, [%0], 0;\n"
        "@!done bra again; }" ::"r"(address_of(this)) : "memory");
  }

 private:
  INLINE static u32 in_block(u32 block, const void* shared) {
    u32 address;
    asm("mapa.shared::cluster.u32 %0, %1, %2;" : "=r"(address) : "r"(address_of(shared)), "r"(block));
    return address;
  }
};
