// A tile's product for 16-bit tokens: weights are dequantized into the register operand.
#pragma once
#include "wgmma_panels.h"

constexpr int STEP_WORDS = STEP_K / 16, GROUP_WORDS = STEP_WORDS / Weights::GROUPS;

// Fragments are dequantized in batches, one while the matrix unit works on the other. The host
// turns OVERLAP off if the assembler mishandles that: see vllm_ckq/backends/hazards.py.
constexpr int BATCH = 2;

// With few tokens, dequantizing is the limit, and a group's sums are fewer to scale than its
// weights.
constexpr bool SCALE_SUMS = TOKENS <= 32 && GROUP_WORDS >= 8;

// Of each unit of 8 tokens, a thread holds this one and the one TOKEN_GAP after it.
DEVICE u32 unit_token(u32 unit, Place place) { return 8 * unit + 2 * place.quad(); }
constexpr int TOKEN_GAP = 1;

struct Tokens {
  TokenRows chunks[CHUNKS];
};

DEVICE Codes read_codes(const Words* first_piece) {
  Codes out;
#pragma unroll
  for (int p = 0; p < PIECES; ++p) out.pieces[p] = first_piece[p * LANES];
  return out;
}

#if SMALL_SCALES
// No scale passes 2^7, so bf16 holds its product with the power that a placed code lacks.
struct FoldedScaler {
  u32 factors[2];

  DEVICE FoldedScaler() {}

  DEVICE explicit FoldedScaler(Pair<e8m0> scales) {
    const u32 exponents = __byte_perm(scales.bits, 0, 0x4140) + PLACED_EXPONENT<Element> * 0x10001;
    for (int row = 0; row < 2; ++row) factors[row] = splat(exponents << 7, row);
  }

  DEVICE Words operator()(Word word) const {
    Words out;
#pragma unroll
    for (int j = 0; j < 4; ++j)
      out.at[j] = mul2<Act>(placed_fp8<Act, Element>(word.rows[j % 2], j / 2), factors[j % 2]);
    return out;
  }
};
static_assert(same<Act, bf16> && !SCALE_SUMS);
#endif

// The same place in each stage of a ring. The compiler must not see how the first was found, or it
// works that out again at every step.
template <class T, class Stage = T> struct InStages {
  u32 first;

  DEVICE explicit InStages(T* in_first) : first(shared_address(in_first)) { pin(first); }

  DEVICE T* operator[](u32 stage) const {
    return static_cast<T*>(__cvta_shared_to_generic(first + stage * u32(sizeof(Stage))));
  }
};

// Up to about 144 tokens, the instructions around the products are the limit, so each one counts.
template <int WIDTH, class Ring, class Cursor>
DEVICE void multiply_tile(Sums<WIDTH>& sums, Ring& memory, const Work& work, Cursor& at,
                          Place place) {
  // A batch that runs into the next step costs its registers in the whole kernel, so only the
  // widest instructions may leave one.
  constexpr bool DRAINS = SCALE_SUMS || WIDTH + 16 < COLUMNS;
  const Weights& any = memory.weights[0];
  const u32 piece = place.warp % 4 * TILE_PIECES + piece_at(place.lane), panel = place.panel(0);
  const InStages<const Words, Weights> pieces(any.at(panel, 0) + piece);
  const InStages<const ScaleCell, Weights> cells(&any.scales[panel][0][place.pair() / CELL_PAIRS]);
#if ZEROS
  const InStages<const u16, Weights> zeros(&any.zeros[panel][0][place.pair()]);
#endif
  const InStages<Barrier> filled(memory.filled), emptied(memory.emptied);
  u64 tokens = operand_descriptor<128>(memory.x);
  pin(tokens);
  const u32 steps = work.end_step - work.first_step;
  u32 previous = 0, left = steps;
  Sums<WIDTH> unscaled = {};
  pin(sums);
#pragma unroll 1
  do {
    const u64 x = tokens + u64(at.stage) * (sizeof(Tokens) / 16);
    auto codes_of = [&](int own, int chunk) {
      return read_codes(pieces[at.stage] + (any.at(own, chunk) - any.at(0, 0)));
    };
    auto scales_of = [&](int group) { return pair_in(cells[at.stage][group * PANEL_CELLS]); };
    Codes codes[CHUNKS][OWN_PANELS];
    Centered center[OWN_PANELS];
    Scaler<Scale> scale[OWN_PANELS];
#if SMALL_SCALES
    FoldedScaler folded[OWN_PANELS];
#endif
    filled[at.stage]->wait(at.parity);
#pragma unroll
    for (int first = 0; first < STEP_WORDS; first += BATCH) {
      Words fragments[BATCH][OWN_PANELS];
#pragma unroll
      for (int i = 0; i < BATCH * OWN_PANELS; ++i) {
        const int word = first + i / OWN_PANELS, chunk = word / 4, own = i % OWN_PANELS;
        const int group = own * Weights::GROUPS + word / GROUP_WORDS;
        if (word == 0) codes[0][own] = codes_of(own, 0);
        if (word % 4 == 0 && chunk + 1 < CHUNKS) codes[chunk + 1][own] = codes_of(own, chunk + 1);
        Words& fragment = fragments[i / OWN_PANELS][own];
#if SMALL_SCALES
        if (word % GROUP_WORDS == 0) folded[own] = FoldedScaler(scales_of(group));
        fragment = folded[own](codes[chunk][own][word % 4]);
#else
        if (word % GROUP_WORDS == 0) {
          scale[own] = Scaler<Scale>(scales_of(group));
#if ZEROS
          center[own] = Centered(zeros[at.stage][group * PAIRS]);
#endif
        }
        fragment = center[own](codes[chunk][own][word % 4]);
        if (!SCALE_SUMS) fragment = scale[own](fragment);
#endif
#pragma unroll
        for (u32& pair : fragment.at) pin(pair);
      }
      open_mma_batch();
#pragma unroll
      for (int i = 0; i < BATCH * OWN_PANELS; ++i) {
        const int word = first + i / OWN_PANELS, own = i % OWN_PANELS;
        const int bytes = word / 4 * sizeof(TokenRows) + word % 4 * 32;
        start_mma(SCALE_SUMS ? unscaled[own] : sums[own], fragments[i / OWN_PANELS][own],
                  x + bytes / 16, !SCALE_SUMS || word % GROUP_WORDS);
      }
      close_mma_batch();
      if (SCALE_SUMS && (first + BATCH) % GROUP_WORDS == 0) {
        wait_for_mma_batches<0>();
        pin(unscaled);
#pragma unroll
        for (int i = 0; i < OWN_PANELS * WIDTH / 2; ++i) {
          const int own = i / (WIDTH / 2), j = i % (WIDTH / 2);
          sums[own][j] +=
              unscaled[own][j] * (j % 4 < 2 ? scale[own].wide.first : scale[own].wide.second);
        }
        pin(sums);
      } else if (DRAINS && first + BATCH == STEP_WORDS) {
        wait_for_mma_batches<0>();
        pin(sums);
      } else {
        wait_for_mma_batches<OVERLAP>();
      }
      if (!DRAINS && first == 0) release(*emptied[previous], place.lane, left != steps);
    }
    if (DRAINS) release(*emptied[at.stage], place.lane);
    previous = at.stage, at.advance();
  } while (--left);
  if (!DRAINS) {
    wait_for_mma_batches<0>();
    release(*emptied[previous], place.lane);
    pin(sums);
  }
}
