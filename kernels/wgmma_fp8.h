// A tile's product for fp8 tokens. Both operands lie in shared memory, in the same order.
//
// The matrix unit keeps only about 14 bits of an fp8 sum, and knows no scales. So it sums PART_K
// columns at a time, and each part is scaled and added in fp32 while another warpgroup multiplies:
//
//     sums[row, column] += part[row, column] * row scale * column scale
//
// A thread has two rows and a quarter of the columns. With TOKEN_ROWS and weights in blocks, it
// needs only two factors for each panel of weights, which is why long prompts take that form.
#pragma once
#include "wgmma_panels.h"

constexpr int PART_CHUNKS = CHUNKS % 2 == 0 && GROUP % 128 == 0 && X_GROUP % 128 == 0 ? 2 : 1;
constexpr int PART_K = PART_CHUNKS * CHUNK_K, PARTS = CHUNKS / PART_CHUNKS * OWN_PANELS;  // a step
static_assert(GROUP % PART_K == 0 && X_GROUP % PART_K == 0);

// Small parts are mostly latency, and leave registers for the next one to run meanwhile.
constexpr int AHEAD = COLUMNS <= 64 && PARTS > 1;

// The order stores the even rows of 16 before the odd ones. So as columns, two units of 8 give a
// thread four neighbours.
DEVICE u32 unit_token(u32 unit, Place place) { return unit / 2 * 16 + 4 * place.quad() + unit % 2; }
constexpr int TOKEN_GAP = 2;

using Tokens = Panels<TOKENS, Pair<float>, X_GROUP, !TOKEN_ROWS>;

// The factors for a thread's sums: from the scales that span whole rows, or from the others.
template <int WIDTH, bool WHOLE_ROWS> struct Factors {
  Pair<float> rows = {1, 1};
  float4 columns[WIDTH / TILE_ROWS];

  template <class Rows, class Columns>
  DEVICE Factors(const Rows& a, const Columns& b, int own, int chunk, Place place) {
    const int panel = place.panel(own), first_tile = TOKEN_ROWS * own * COLUMNS / TILE_ROWS;
    if (Rows::WHOLE_ROWS == WHOLE_ROWS)
      rows = widen(a.scale_pair(panel, chunk * Rows::GROUPS / CHUNKS, place.pair()));
#pragma unroll
    for (int tile = 0; tile < WIDTH / TILE_ROWS; ++tile) {
      columns[tile] =
          Columns::WHOLE_ROWS == WHOLE_ROWS
              ? b.scale_four(first_tile + tile, chunk * Columns::GROUPS / CHUNKS, place.quad())
              : float4{1, 1, 1, 1};
    }
  }

  DEVICE float operator[](int sum) const {
    const float4 four = columns[sum / 8];
    const float column = sum % 2 ? (sum & 4 ? four.w : four.z) : (sum & 4 ? four.y : four.x);
    return column * (sum & 2 ? rows.second : rows.first);
  }
};

#if TOKEN_ROWS
template <class Ring> DEVICE const Tokens& rows_of(Ring& ring, u32 stage) { return ring.x[stage]; }
template <class Ring> DEVICE const Weights& columns_of(Ring& ring, u32 stage) {
  return ring.weights[stage];
}
#else
template <class Ring> DEVICE const Weights& rows_of(Ring& ring, u32 stage) {
  return ring.weights[stage];
}
template <class Ring> DEVICE const Tokens& columns_of(Ring& ring, u32 stage) {
  return ring.x[stage];
}
#endif

// A warpgroup's operands for one step. Rows that meet several blocks of columns are read once, into
// registers.
template <class Rows, class Columns> struct Operands {
  static constexpr int PIECES_OF_ROWS = sizeof(Rows) / 16, PIECES_OF_COLUMNS = sizeof(Columns) / 16;
  const Rows& a;  // Any stage gives the distances inside one.
  const Columns& b;
  u64 columns;
#if REGISTER_ROWS
  u32 first_piece;
  Words rows[2 * CHUNKS];
#else
  u64 rows;
#endif

  DEVICE Operands(const Rows& a, const Columns& b, Place place)
      : a(a), b(b), columns(b.descriptor(0)) {
#if REGISTER_ROWS
    const u32 line = place.warp % 4 * TILE_ROWS + place.lane % 16;
    first_piece =
        shared_address(a.at(place.panel(0), 0) + 4 * line + (place.lane / 16 ^ line / 2 % 4));
#else
    rows = a.descriptor(place.panel(0));
#endif
  }

  DEVICE void move(int stages) {
    columns = moved(columns, stages * PIECES_OF_COLUMNS);
#if REGISTER_ROWS
    first_piece += stages * sizeof(Rows);
#else
    rows = moved(rows, stages * PIECES_OF_ROWS);
#endif
  }

  DEVICE void read() {
#if REGISTER_ROWS
#pragma unroll
    for (int i = 0; i < 2 * CHUNKS; ++i)
      rows[i] = load_matrices((first_piece ^ i % 2 * 32) + (a.at(0, i / 2) - a.at(0, 0)) * 16);
#endif
  }

  template <int SUMS> DEVICE void start(float (&part)[SUMS], int own, int first_chunk) const {
    pin(part);
    open_mma_batch();
#pragma unroll
    for (int half = 0; half < 2 * PART_CHUNKS; ++half) {
      const int chunk = first_chunk + half / 2, inside = half % 2 * 2;
      const int block = TOKEN_ROWS * own * COLUMNS / PANEL_ROWS;
#if REGISTER_ROWS
      const Words& left = rows[2 * first_chunk + half];
#else
      const u64 left = moved(rows, a.at(Place{}.panel(own), chunk) - a.at(0, 0) + inside);
#endif
      start_mma(part, left, moved(columns, b.at(block, chunk) - b.at(0, 0) + inside), half);
    }
    close_mma_batch();
  }
};

// The matrix unit idles unless a warpgroup is back within one part's time. So the next step is
// prepared while the last part of this one runs.
template <int WIDTH, class Ring, class Cursor>
DEVICE void multiply_tile(Sums<WIDTH>& sums, Ring& ring, const Work& work, Cursor& at,
                          Place place) {
  constexpr bool ANY_WHOLE_ROWS = Weights::WHOLE_ROWS || Tokens::WHOLE_ROWS;
  float parts[1 + AHEAD][WIDTH / 2] = {};
  if (TOKEN_ROWS && work.token + place.panel(0) * PANEL_ROWS >= work.p.m) {
#pragma unroll 1
    for (u32 step = work.first_step; step < work.end_step; ++step, at.advance()) {
      ring.filled[at.stage].wait(at.parity);
      release(ring.emptied[at.stage], place.lane);
    }
    return;
  }
  Operands operands(rows_of(ring, at.stage), columns_of(ring, at.stage), place);
  ring.filled[at.stage].wait(at.parity);
  operands.read();
  u32 stage, left = work.end_step - work.first_step;
#pragma unroll 1
  do {
    stage = at.stage;
    const auto& rows = rows_of(ring, stage);
    const auto& columns = columns_of(ring, stage);
    auto start = [&](int i) {
      operands.start(parts[i & AHEAD], i % OWN_PANELS, i / OWN_PANELS * PART_CHUNKS);
    };
    if (AHEAD) start(0);
#pragma unroll
    for (int i = 0; i < PARTS; ++i) {
      const int own = i % OWN_PANELS;
      if (i + AHEAD < PARTS) start(i + AHEAD);
      const Factors<WIDTH, false> factors(rows, columns, own, i / OWN_PANELS * PART_CHUNKS, place);
      bool ready = true;
      if (i + 1 < PARTS) {
        wait_for_mma_batches<AHEAD>();
      } else {
        at.advance(), --left;
        operands.move(at.stage - stage);
        ready = ring.filled[at.stage].has_ended(at.parity) || !left;
        wait_for_mma_batches<0>();
        if (!ANY_WHOLE_ROWS || left) release(ring.emptied[stage], place.lane);
        if (!ready) ring.filled[at.stage].wait(at.parity);
        operands.read();
      }
      pin(parts[i & AHEAD]);
#pragma unroll
      for (int j = 0; j < WIDTH / 2; ++j) sums[own][j] += parts[i & AHEAD][j] * factors[j];
      pin(sums[own]);
    }
  } while (left);
  if (!ANY_WHOLE_ROWS) return;
#pragma unroll
  for (int own = 0; own < OWN_PANELS; ++own) {
    const Factors<WIDTH, true> factors(rows_of(ring, stage), columns_of(ring, stage), own, 0,
                                       place);
#pragma unroll
    for (int j = 0; j < WIDTH / 2; ++j) sums[own][j] *= factors[j];
    pin(sums[own]);
  }
  sync_warp();
  release(ring.emptied[stage], place.lane);
}
