// Hopper's barriers, copy engine, clusters and warpgroup matrix instruction (sm_90a).
#pragma once
#include "common.h"

constexpr int WARPGROUP = 4 * LANES;

struct alignas(64) TensorMap {
  u64 opaque[16];
};

DEVICE u32 cluster_rank() {
  u32 rank;
  asm("mov.u32 %0, %%cluster_ctarank;" : "=r"(rank));
  return rank;
}

// Waits for every thread of the cluster that has not exited. It orders no memory access.
DEVICE void meet_cluster() {
  asm volatile("barrier.cluster.arrive.relaxed; barrier.cluster.wait;" ::: "memory");
}

// True in one lane of the warp, always the same. Unlike a test of the lane's number, it tells the
// assembler that one thread runs, which saves a loop around each copy.
DEVICE bool elected() {
  u32 chosen;
  asm volatile("{ .reg .pred p; elect.sync _|p, 0xFFFFFFFF; selp.u32 %0, 1, 0, p; }"
               : "=r"(chosen));
  return chosen;
}

// The value of lane `index`, among the COUNT neighbouring lanes that this one belongs to.
template <int COUNT> DEVICE u32 from_neighbour(u32 value, int index) {
  return __shfl_sync(~0u, value, index, COUNT);
}

DEVICE void copy_async(float* to, const float* from) {
  asm volatile("cp.async.ca.shared.global [%0], [%1], 4;" ::"r"(shared_address(to)), "l"(from)
               : "memory");
}

DEVICE void sync_warpgroup(int index) {
  asm volatile("bar.sync %0, %1;" ::"r"(index + 1), "n"(WARPGROUP) : "memory");
}

// The address of the same variable in another block of the cluster.
DEVICE u32 peer_address(const void* pointer, u32 rank) {
  u32 out;
  asm("mapa.shared::cluster.u32 %0, %1, %2;" : "=r"(out) : "r"(shared_address(pointer)), "r"(rank));
  return out;
}

// A phase ends when all arrivals and all announced bytes have come.
struct Barrier {
  u64 state;

  DEVICE void init(int arrivals) {
    asm volatile("mbarrier.init.shared.b64 [%0], %1;" ::"r"(shared_address(this)), "r"(arrivals));
  }
  DEVICE static void publish() {
    asm volatile("fence.mbarrier_init.release.cluster;" ::: "memory");
  }
  DEVICE void arrive() {
    asm volatile("mbarrier.arrive.shared.b64 _, [%0];" ::"r"(shared_address(this)) : "memory");
  }
  // A branch between two products would make the assembler wait for each.
  DEVICE void arrive_at(u32 rank, bool wanted) {
    asm volatile(
        "{ .reg .pred p; setp.ne.u32 p, %1, 0; @p mbarrier.arrive.shared::cluster.b64 _, [%0]; }" ::
            "r"(peer_address(this, rank)),
        "r"(u32(wanted))
        : "memory");
  }
  DEVICE void arrive_expecting(u32 bytes) {
    asm volatile("mbarrier.arrive.expect_tx.shared.b64 _, [%0], %1;" ::"r"(shared_address(this)),
                 "r"(bytes)
                 : "memory");
  }
  // Counts as one arrival, once this thread's earlier copy_async calls have ended.
  DEVICE void arrive_after_copies() {
    asm volatile("cp.async.mbarrier.arrive.noinc.shared.b64 [%0];" ::"r"(shared_address(this))
                 : "memory");
  }
  DEVICE bool has_ended(u32 parity) {
    u32 done;
    asm volatile(
        "{ .reg .pred done; mbarrier.test_wait.parity.shared.b64 done, [%1], %2;"
        "  selp.u32 %0, 1, 0, done; }"
        : "=r"(done)
        : "r"(shared_address(this)), "r"(parity)
        : "memory");
    return done;
  }
  DEVICE void wait(u32 parity) {
    asm volatile(
        "{ .reg .pred done; again: mbarrier.try_wait.parity.shared.b64 done, [%0], %1;"
        "  @!done bra again; }" ::"r"(shared_address(this)),
        "r"(parity)
        : "memory");
  }
};

DEVICE void prefetch_map(const TensorMap& map) {
  asm volatile("prefetch.tensormap [%0];" ::"l"(&map) : "memory");
}

// Copies to the same place in the first RECEIVERS blocks of the cluster, or to this block alone,
// where the data may be marked for L2 to drop first. Other copies carry no hint at all.
template <int RECEIVERS = 1>
DEVICE void copy_bytes(void* to, const void* from, u32 bytes, Barrier& done,
                       bool passes_once = false) {
#define COPY "cp.async.bulk.shared::cluster.global.mbarrier::complete_tx::bytes"
#define OPERANDS "r"(shared_address(to)), "l"(from), "r"(bytes), "r"(shared_address(&done))
  if (RECEIVERS > 1) {
    asm volatile(COPY ".multicast::cluster [%0], [%1], %2, [%3], %4;" ::OPERANDS,
                 "h"(u16((1 << RECEIVERS) - 1))
                 : "memory");
  } else if (passes_once) {
    asm volatile(COPY ".L2::cache_hint [%0], [%1], %2, [%3], %4;" ::OPERANDS, "l"(drop_first())
                 : "memory");
  } else {
    asm volatile(COPY " [%0], [%1], %2, [%3];" ::OPERANDS : "memory");
  }
#undef OPERANDS
#undef COPY
}

// The same for a box of a tensor. Elements outside the tensor arrive as zeros.
template <int RECEIVERS>
DEVICE void load_box(void* to, const TensorMap& map, int column, int row, Barrier& done,
                     bool passes_once = false) {
#define LOAD_BOX "cp.async.bulk.tensor.2d.shared::cluster.global.mbarrier::complete_tx::bytes"
#define OPERANDS \
  "r"(shared_address(to)), "l"(&map), "r"(column), "r"(row), "r"(shared_address(&done))
  if (RECEIVERS > 1) {
    asm volatile(LOAD_BOX ".multicast::cluster [%0], [%1, {%2, %3}], [%4], %5;" ::OPERANDS,
                 "h"(u16((1 << RECEIVERS) - 1))
                 : "memory");
  } else if (passes_once) {
    asm volatile(LOAD_BOX ".L2::cache_hint [%0], [%1, {%2, %3}], [%4], %5;" ::OPERANDS,
                 "l"(drop_first())
                 : "memory");
  } else {
    asm volatile(LOAD_BOX " [%0], [%1, {%2, %3}], [%4];" ::OPERANDS : "memory");
  }
#undef OPERANDS
#undef LOAD_BOX
}

// Makes this thread's shared-memory stores visible to the copy engine.
DEVICE void publish_to_copy_engine() {
  asm volatile("fence.proxy.async.shared::cta;" ::: "memory");
}

// Elements outside the tensor are dropped. Only a tensor with three AXES has a `plane`.
template <int AXES>
DEVICE void store_box(const TensorMap& map, int column, int row, int plane, const void* from,
                      bool passes_once) {
#define OPERANDS "l"(&map), "r"(column), "r"(row), "r"(plane), "r"(shared_address(from))
#define STORE_BOX(axes, place)                                                                    \
  if (passes_once) {                                                                              \
    asm volatile("cp.async.bulk.tensor." axes                                                     \
                 ".global.shared::cta.bulk_group.L2::cache_hint " place ", [%4], %5;" ::OPERANDS, \
                 "l"(drop_first())                                                                \
                 : "memory");                                                                     \
  } else {                                                                                        \
    asm volatile("cp.async.bulk.tensor." axes ".global.shared::cta.bulk_group " place             \
                 ", [%4];" ::OPERANDS                                                             \
                 : "memory");                                                                     \
  }
  if constexpr (AXES == 2) {
    STORE_BOX("2d", "[%0, {%1, %2}]")
  } else {
    STORE_BOX("3d", "[%0, {%1, %2, %3}]")
  }
  asm volatile("cp.async.bulk.commit_group;" ::: "memory");
#undef OPERANDS
#undef STORE_BOX
}

DEVICE void wait_until_boxes_are_read() {
  asm volatile("cp.async.bulk.wait_group.read 0;" ::: "memory");
}

// Writes 16 bytes into a peer's shared memory, and counts them on its barrier.
DEVICE void send(void* to, const float* values, Barrier& done, u32 rank) {
  asm volatile(
      "st.async.shared::cluster.mbarrier::complete_tx::bytes.v4.f32 [%0], {%1, %2, %3, %4}, "
      "[%5];" ::"r"(peer_address(to, rank)),
      "f"(values[0]), "f"(values[1]), "f"(values[2]), "f"(values[3]), "r"(peer_address(&done, rank))
      : "memory");
}

template <int COUNT> DEVICE void give_registers() {
  asm volatile("setmaxnreg.dec.sync.aligned.u32 %0;" ::"n"(COUNT));
}

template <int COUNT> DEVICE void take_registers() {
  asm volatile("setmaxnreg.inc.sync.aligned.u32 %0;" ::"n"(COUNT));
}

// Describes lines of 64 or 128 bytes, under the swizzle of that size, in blocks of eight.
template <int LINE> DEVICE u64 operand_descriptor(const void* first) {
  return u64((LINE == 128 ? 1u : 2u) << 30 | 8 * LINE >> 4) << 32 |
         (shared_address(first) & 0x3FFFF) >> 4;
}

// The same operand, `pieces` of 16 bytes further on. The upper word stays a constant.
DEVICE u64 moved(u64 descriptor, int pieces) {
  return descriptor & ~0xFFFFFFFFull | u32(descriptor) + pieces;
}

DEVICE void open_mma_batch() { asm volatile("wgmma.fence.sync.aligned;" ::: "memory"); }
DEVICE void close_mma_batch() { asm volatile("wgmma.commit_group.sync.aligned;" ::: "memory"); }

template <int PENDING> DEVICE void wait_for_mma_batches() {
  asm volatile("wgmma.wait_group.sync.aligned %0;" ::"n"(PENDING) : "memory");
}

// Keeps the compiler from moving a use of `value` across a wait, which it cannot see through.
DEVICE void pin(float& value) { asm volatile("" : "+f"(value)::"memory"); }
DEVICE void pin(u32& value) { asm volatile("" : "+r"(value)::"memory"); }
DEVICE void pin(u64& value) { asm volatile("" : "+l"(value)::"memory"); }
template <class T, int COUNT> DEVICE void pin(T (&values)[COUNT]) {
#pragma unroll
  for (T& value : values) pin(value);
}

// Start sum[64 x WIDTH] = rows * columns + (add ? sum : 0), over 32 bytes of k. The instruction
// lists every register of `sum`, so the host spells it out for EACH_WIDTH, narrowest first.
#if !REGISTER_ROWS
#define START_MMA(WIDTH, TEXT, ...)                                                 \
  DEVICE void start_mma(float (&sum)[WIDTH / 2], u64 rows, u64 columns, bool add) { \
    asm volatile(TEXT : __VA_ARGS__ : "l"(rows), "l"(columns), "r"(u32(add)));      \
  }
#else
#define START_MMA(WIDTH, TEXT, ...)                                                          \
  DEVICE void start_mma(float (&sum)[WIDTH / 2], const Words& rows, u64 columns, bool add) { \
    asm volatile(TEXT                                                                        \
                 : __VA_ARGS__                                                               \
                 : "r"(rows.at[0]), "r"(rows.at[1]), "r"(rows.at[2]), "r"(rows.at[3]),       \
                   "l"(columns), "r"(u32(add)));                                             \
  }
#endif
EACH_WIDTH(START_MMA)
