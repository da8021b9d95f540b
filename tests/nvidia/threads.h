// A block's threads as coroutines, and the parts of CUDA C++ that the kernels use.
//
// Warps take turns in a seeded random order. A copy poisons its target at once and ends as late as
// it can, so a missing wait on either side shows as a NaN.
#include <math.h>
#include <stdlib.h>
#include <string.h>
#include <ucontext.h>

#define __CUDA_ARCH__ 900
#define __device__
#define __global__
#define __shared__
#define __grid_constant__
#define __forceinline__ inline
#define __align__(bytes)
#define __launch_bounds__(...)

alignas(1024) unsigned char shared[228 * 1024];
struct {
  unsigned x;
} threadIdx, blockIdx, gridDim;
struct alignas(16) float4 {
  float x, y, z, w;
};

namespace gpu {

// A lambda without the standard library. It holds a copy of what it captured.
struct Action {
  bool (*call)(void*);
  alignas(8) char captured[120];

  Action() = default;
  template <class F> Action(F f) : call([](void* f) { return (*static_cast<F*>(f))(); }) {
    static_assert(sizeof(F) <= sizeof(captured));
    memcpy(captured, &f, sizeof(F));
  }
  bool operator()() { return call(captured); }
};

// Work that was started, in batches. A null action closes one.
struct Queue {
  Action at[256];
  unsigned first, end, closed;
};

constexpr int MOST_THREADS = 1024, STACK_BYTES = 64 * 1024;

struct Thread {
  ucontext_t context;
  Action can_run;
  Queue copies, stores, products, signals;
  unsigned meetings;
  bool done;
}* threads;

struct Meeting {
  unsigned arrived, round;
} named[16], warps[MOST_THREADS / 32];

ucontext_t scheduler;
const char* failure;
unsigned shared_bytes, thread_count;

inline Thread& self() { return threads[threadIdx.x]; }

[[noreturn]] inline void fault(const char* why) {
  failure = why;
  setcontext(&scheduler);
  abort();
}

inline void wait_until(Action ready) {
  self().can_run = ready;
  swapcontext(&self().context, &scheduler);
}

inline void meet(Meeting& meeting, unsigned count) {
  const unsigned round = meeting.round;
  if (++meeting.arrived == count) meeting = {0, round + 1};
  wait_until([&meeting, round] { return meeting.round != round; });
}

// Returns the value that each lane of the warp gave.
template <class T> const T* exchange(T value) {
  static T values[MOST_THREADS / 32][2][32];
  T* all = values[threadIdx.x / 32][self().meetings++ % 2];
  all[threadIdx.x % 32] = value;
  meet(warps[threadIdx.x / 32], 32);
  return all;
}

inline void push(Queue& queue, Action work) {
  if (queue.end - queue.first == 256) fault("too much work in flight");
  queue.at[queue.end++ % 256] = work;
}

inline void close(Queue& queue) { push(queue, {}), ++queue.closed; }

// Does the oldest piece of work. Returns true if that signalled a barrier.
inline bool finish_one(Queue& queue) {
  Action& work = queue.at[queue.first++ % 256];
  return work.call ? work() : (--queue.closed, false);
}

inline void finish(Queue& queue, unsigned pending) {
  wait_until([] { return true; });
  while (queue.closed > pending) finish_one(queue);
}

// Ends one thread's oldest copies, up to the first that a barrier waits for.
inline bool signal_one() {
  const unsigned start = rand();
  for (unsigned i = 0; i < thread_count; ++i) {
    if (Queue& signals = threads[(start + i) % thread_count].signals; signals.first != signals.end)
      return finish_one(signals), true;
  }
  return false;
}

inline void (*entry)();

inline void run_thread() {
  entry();
  const Thread& own = self();
  if (own.stores.first != own.stores.end || own.products.first != own.products.end)
    fault("a thread ended with work in flight");
  self().done = true;
}

inline void run_block() {
  memset(shared, 0xFF, sizeof(shared));
  memset(named, 0, sizeof(named)), memset(warps, 0, sizeof(warps));
  static char* stacks = static_cast<char*>(malloc(MOST_THREADS * STACK_BYTES));
  free(threads);
  threads = static_cast<Thread*>(calloc(thread_count, sizeof(Thread)));
  for (unsigned i = 0; i < thread_count; ++i) {
    ucontext_t& context = threads[i].context;
    getcontext(&context);
    context.uc_stack = {stacks + i * STACK_BYTES, 0, STACK_BYTES}, context.uc_link = &scheduler;
    makecontext(&context, run_thread, 0);
    threads[i].can_run = [] { return true; };
  }
  getcontext(&scheduler);  // for a fault in a copy
  while (!failure) {
    bool ran = false, left = false;
    for (unsigned i = 0, first = rand() % (thread_count / 32) * 32; i < thread_count; ++i) {
      if (ran && i % 32 == 0 && rand() % 2) break;  // Some warps fall far behind.
      threadIdx.x = (first + i) % thread_count;
      left |= !self().done;
      if (failure || self().done || !self().can_run()) continue;
      ran = true;
      swapcontext(&scheduler, &self().context);
    }
    if (!left) return;
    if (!ran && !signal_one()) failure = "every thread waits";
  }
}

template <class... A> void call(void (*kernel)(A...), void** arguments) {
  struct InOrder {
    InOrder(void (*kernel)(A...), A... values) { kernel(values...); }
  };
  auto next = [&]<class T>(T value) { return memcpy(&value, *arguments++, sizeof(T)), value; };
  InOrder{kernel, next(A{})...};
}

// Returns what went wrong, or null. The last block runs first, so that a block which writes past
// its share spoils a finished one.
inline const char* launch(void (*kernel)(), unsigned blocks, unsigned warps, unsigned bytes) {
  entry = kernel, failure = nullptr, thread_count = 32 * warps, shared_bytes = bytes;
  srand(0);
  for (blockIdx.x = gridDim.x = blocks; blockIdx.x-- && !failure;) run_block();
  return failure;
}

}  // namespace gpu

inline void __syncthreads() { gpu::meet(gpu::named[0], gpu::thread_count); }
inline void __syncwarp() { gpu::exchange(0); }

template <class T> T __shfl_sync(unsigned, T value, int index, int width = 32) {
  return gpu::exchange(value)[threadIdx.x % 32 / width * width + index % width];
}

inline unsigned __byte_perm(unsigned low, unsigned high, unsigned selector) {
  const unsigned long long bytes = 1ull * high << 32 | low;
  unsigned out = 0;
  for (int i = 0; i < 4; ++i) out |= (bytes >> 8 * (selector >> 4 * i & 7) & 0xFF) << 8 * i;
  return out;
}

template <class A, class B> auto min(A a, B b) { return a < b ? a : b; }
template <class A, class B> auto max(A a, B b) { return a < b ? b : a; }
template <class T> T __ldcg(const T* from) { return *from; }
inline float __uint_as_float(unsigned bits) { return __builtin_bit_cast(float, bits); }
inline unsigned __cvta_generic_to_shared(const void* pointer) {
  return static_cast<const unsigned char*>(pointer) - shared;
}
inline void* __cvta_shared_to_generic(unsigned address) { return shared + address; }
