// One of an MoE block's two products. A slot is a token's turn at one expert.
//
//                  UP                                    down
//     SORTED       a tile is a run of one expert's       the same runs -> a row for each slot,
//                  slots -> a row of h for each            which another kernel weighs and sums
//     otherwise    a tile is one slot -> its row of h    a block is one token: each warp takes a
//                                                          slot, and their sums meet in the block
#include TILE
#include "spans.h"

struct Routes {
  const int* ids;
  const float* weights;
  const int* expert_map;
  int map_size, count;

  // The slot's expert on this rank, or -1.
  DEVICE int expert(int slot) const {
    u32 id = load_from_l2(ids + slot);
    if (expert_map) id = id < map_size ? expert_map[id] : -1;
    return id < count ? id : -1;
  }
};

struct Expert {
  Weight weight;
  const Act* bias;

  DEVICE Expert operator[](i64 index) const {
    const i64 first_panel = index * ceil_div(weight.n, PANEL_ROWS);
    return {weight.from_panel(first_panel), bias ? bias + first_panel * PANEL_ROWS : nullptr};
  }
};

struct ExpertOutput {
  static constexpr int WIDTH = UP ? 2 : 1;
  const Act* bias;
  const float* weights;
  const int* order;
  Act* y;
  int n, first;

  template <int COUNT> DEVICE void store(u32 token, u32 feature, float (&sums)[COUNT]) const {
    const i64 place = first + token;
    if constexpr (UP) {
      const float weight = WEIGHT_ON_INPUT ? weights[SORTED ? order[place] : place] : 1;
      for (float& sum : sums) sum *= weight;
      GatedOutput{bias, y, n}.store(place, feature, sums);
    } else {
      add_bias(sums, bias, feature);
      store_rounded(y + place * n + feature, sums);
    }
  }
};

#if !UP && !SORTED
DEVICE void sum_slots(const Tokens& h, const Expert& experts, const Routes& routes, int token,
                      u32 first_feature, Act* y) {
  constexpr int WAYS = WARPS / TOP_K;
  WarpMemory* memory = warp_memory();
  const int warp = warp_index(), own_slot = token * TOP_K + warp / WAYS;
  if (const int expert = routes.expert(own_slot); expert >= 0) {
    const Tokens row{h.values + own_slot * h.stride, h.stride, 1, h.k};
    multiply_steps<WAYS>(row, experts[expert].weight, first_feature, warp % WAYS, memory[warp]);
  }
  wait_for_inputs();
  sync_block();
#pragma unroll 1
  for (u32 row = thread_index(); row < min(FEATURES, experts.weight.n - int(first_feature));
       row += THREADS) {
    float total[1] = {};
#pragma unroll
    for (int i = 0; i < TOP_K; ++i) {
      const int slot = token * TOP_K + i, expert = routes.expert(slot);
      if (expert < 0) continue;
      float sum[1] = {};
#pragma unroll
      for (int way = 0; way < WAYS; ++way) sum[0] += memory[i * WAYS + way].sums[0][row];
      add_bias(sum, experts[expert].bias, first_feature + row);
      total[0] += WEIGHT_ON_INPUT ? sum[0] : sum[0] * routes.weights[slot];
    }
    store_rounded(y + i64(token) * experts.weight.n + first_feature + row, total);
  }
}
#endif

KERNEL(THREADS, BLOCKS)
experts(const Act* x, const Words* words, const ScaleCell* scales, const u16* zeros,
        const Act* bias, Act* y, const int* ids, const float* weights, const int* expert_map,
        const int* order, const Span* spans, i64 x_stride, int n, int k, int map_size, int count) {
  const Routes routes{ids, weights, expert_map, map_size, count};
  const Expert all{{words, scales, zeros, n, k}, bias};
  const u32 feature_tiles = ceil_div(n, FEATURES);
  const int tile = block_index() / feature_tiles,
            first_feature = block_index() % feature_tiles * FEATURES;
  if (UP) wait_for_inputs();  // See spans.h.
#if !UP && !SORTED
  sum_slots({x, x_stride, 1, k}, all, routes, tile, first_feature, y);
#else
  const Span span = SORTED ? spans[tile].from_l2() : Span{routes.expert(tile), tile, 1};
  if (span.expert < 0) return wait_for_inputs();
  const i64 first_row = GATHER ? 0 : UP ? tile / TOP_K : span.first;
  const Tokens tokens{x + first_row * x_stride, x_stride, span.count, k, order + span.first};
  const Expert own = all[span.expert];
  multiply_tile(tokens, own.weight, first_feature, tile,
                ExpertOutput{own.bias, weights, order, y, n, span.first});
#endif
}
