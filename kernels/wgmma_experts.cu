// One of a sorted MoE block's two products on Hopper; the first is GATED. Row p of y belongs to
// place p of the sorted slots.
//
// A block stays resident and takes tile after tile. A tile is one span by PANELS x 64 of its
// expert's features, and it runs on the narrowest instruction that holds the span:
//
//     span 0, 140 tokens  | tile 0 | tile 1 | tile 2 |    144 columns
//     span 1, 9 tokens    | tile 3 | tile 4 | tile 5 |     32 columns
//
// In a BAND of spans, tiles go down the spans first, so that an expert's spans share its weights in
// L2. SHARERS are as in wgmma.cu, and need PLACED tokens.
#include "spans.h"
#include "wgmma_store.h"
#if !PLACED
#include "wgmma_gather.h"
#endif

// Makes each tile a problem of its own: one expert, and the rows up to the span's end.
struct Schedule : Work {
  Problem all;
  const Span* spans;
  u32 span_count, index, feature_tiles, span;
  int ahead;
  static constexpr bool WHOLE_WARP = true;

  DEVICE Schedule(const Problem& all, const Span* spans, u32 span_count)
      : all(all), spans(spans), span_count(span_count), index(blockIdx.x / SHARERS) {
    p = all, rank = blockIdx.x % SHARERS, first_step = 0, end_step = u32(p.chunks) / CHUNKS;
    feature_tiles = ceil_div(p.n, SHARERS * PANELS * PANEL_ROWS);
    look_ahead();
  }

  DEVICE TilePlace tile() const {
    if (BAND == 1) return {index / feature_tiles, index % feature_tiles};
    return banded(index, BAND, span_count, feature_tiles);
  }

  // Each lane holds one field of the next span. Were the value uniform, the warp would wait here.
  DEVICE void look_ahead() {
    ahead = index < span_count * feature_tiles
                ? load_from_l2(&spans[tile().token_tile].expert + threadIdx.x % LANES % 3)
                : -1;
  }

  DEVICE bool next_tile() {
    auto field = [&](int i) { return int(from_neighbour<LANES>(ahead, i)); };
    const Span next{field(0), field(1), field(2)};
    if (next.expert < 0) return false;
    const u64 panels = next.expert * ceil_div(p.n, PANEL_ROWS);
    const u64 groups = panels * group_count(p.chunks);
    p.weights = {all.weights.words + panels * p.chunks * CHUNK_PIECES,
                 all.weights.scales + groups * PANEL_CELLS, all.weights.zeros + groups * PAIRS};
    p.bias = all.bias ? all.bias + panels * PAIRS : nullptr;
    token = next.first, p.m = next.first + next.count;
    span = tile().token_tile, panel = (tile().feature_tile * SHARERS + rank) * PANELS;
    index += gridDim.x / SHARERS;
    look_ahead();
    return true;
  }

  // Plane p of the map is the TOKENS rows before row p. So rows past the span fall outside it.
  DEVICE void store_rows(const TensorMap& y, int column, int row, const void* from) const {
    store_box<3>(y, column, TOKENS - (p.m - token) + row, p.m, from, large_y(all));
  }
};

#if PLACED
// The quantizer has given each span TOKENS rows of its own, which the copy engine can fetch.
constexpr int GATHERERS = 1;

DEVICE void load_tokens(Memory& memory, const Matrix<Pair<float>>& x, Schedule work) {
  wait_for_inputs();
  let_next_kernel_start();
  for (Cursor at; work.next_tile();) {
    const u32 first = work.span * TOKENS, end = first + work.p.m - work.token;
    each_step(memory, work, at, [&](u32 stage, u32 step) {
      if (!elected()) return;
      memory.x[stage].fetch<SHARERS>(x, first, end, work.p.chunks, step, work.rank, false,
                                     memory.filled[stage]);
    });
  }
}
#else
DEVICE void gather_tokens(Memory& memory, const TokenSource& x, const int* order, Schedule work) {
  wait_for_inputs();
  let_next_kernel_start();
  for (Cursor at; work.next_tile();) {
    const Gather gather(work, order, thread_index() - (MATH_WARPS + 1) * LANES);
    each_step(memory, work, at, [&](u32 stage, u32 step) {
      gather.fetch(memory.x[stage], x, work.p.chunks, step);
      memory.filled[stage].arrive_after_copies();
    });
  }
  close_copy_batch();
  wait_for_copy_batches<0>();
}
#endif

template <int WIDTH>
DEVICE void weigh(Sums<WIDTH>& sums, const int* order, const float* weights, const Work& work,
                  Place place) {
#pragma unroll
  for (int j = 0; j < WIDTH / 2; ++j) {
    const int token = TOKEN_ROWS ? place.warpgroup() * PANEL_ROWS + 2 * place.pair() + j / 2 % 2
                                 : unit_token(j / 4, place) + j % 2 * TOKEN_GAP;
    const float weight = weights[order[min(work.token + token, work.p.m - 1)]];
#pragma unroll
    for (int own = 0; own < OWN_PANELS; ++own) sums[own][j] *= weight;
  }
}

template <int WIDTH>
DEVICE void compute_tile(Memory& memory, const TensorMap& y, const int* order, const float* weights,
                         const Schedule& work, Cursor& at, Place place) {
  Sums<WIDTH> sums = {};
  multiply_tile<WIDTH>(sums, memory, work, at, place);
  pin(place.lane);  // Or the addresses of all results are worked out early, and held in registers.
  if (GATED && WEIGHT_ON_INPUT) weigh<WIDTH>(sums, order, weights, work, place);
  store_tile<WIDTH>(sums, memory, y, work, place);
}

DEVICE void compute(Memory& memory, const TensorMap& y, const int* order, const float* weights,
                    Schedule work, Place place) {
  for (Cursor at; work.next_tile();) {
#define COMPUTE(WIDTH, ...)                                          \
  if (WIDTH == COLUMNS || work.p.m - work.token <= WIDTH) {          \
    compute_tile<WIDTH>(memory, y, order, weights, work, at, place); \
    continue;                                                        \
  }
    EACH_WIDTH(COMPUTE)
#undef COMPUTE
  }
  if (STAGED) wait_until_boxes_are_read();
  if (SHARERS > 1) meet_cluster();  // A peer may still arrive on this block's barriers.
}

KERNEL(THREADS, BLOCKS)
wgmma_experts(const __grid_constant__ TensorMap y_map, const Words* x, const float* x_scales,
              const Words* words, const ScaleCell* scales, const u16* zeros, const Pair<Act>* bias,
              Pair<Act>* y, const float* weights, const int* order, const Span* spans, int x_stride,
              int slots, int n, int k, int span_count) {
  const Problem all{{words, scales, zeros}, bias, y, slots, n, ceil_div(k, CHUNK_K)};
  const Place place{u32(warp_index()), threadIdx.x % LANES};
  Memory& memory = prepare_ring(GATHERERS);
  if (GATED) wait_for_inputs();  // See spans.h. No sum is stored before its tokens' loaders wait.
  if (BAND > 1) span_count = load_from_l2(&spans[span_count].first);  // those in use
  const Schedule work(all, spans, span_count);

  if (place.warp >= MATH_WARPS) {
    if constexpr (LARGE) give_registers<LOADER_REGISTERS>();
    if (place.warp == MATH_WARPS) {
      load_weights<FP8 && TOKENS <= 64>(memory, work);
    } else if (place.warp <= MATH_WARPS + ceil_div(GATHERERS, LANES)) {
#if PLACED
      load_tokens(memory, {x, reinterpret_cast<const Pair<float>*>(x_scales)}, work);
#else
      gather_tokens(memory, {x, x_scales, 2u * x_stride, u32(ceil_div(k, 8))}, order, work);
#endif
    }
  } else {
    if constexpr (LARGE) take_registers<MATH_REGISTERS>();
    compute(memory, y_map, order, weights, work, place);
  }
}
