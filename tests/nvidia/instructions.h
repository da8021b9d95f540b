// The PTX instructions that the kernels use, from NVIDIA's PTX ISA guide.
#include "threads.h"

namespace gpu {

using Byte = unsigned char;
using Word = unsigned;
using Long = unsigned long long;

// Numbers.

struct Type {
  int exponent, mantissa;
  constexpr int bytes() const { return (1 + exponent + mantissa) / 8; }
  constexpr int bias() const { return (1 << exponent - 1) - 1; }
};
constexpr Type f16{5, 10}, bf16{8, 7}, e4m3{4, 3}, e5m2{5, 2};

inline float decode(Type type, Word bits) {
  const int top = (1 << type.exponent) - 1, field = bits >> type.mantissa & top;
  const int one = 1 << type.mantissa, fraction = bits & one - 1;
  const bool special = field == top && (type.exponent > 4 || fraction == one - 1);
  const float size = special ? (fraction ? NAN : INFINITY)
                             : ldexpf(field ? one + fraction : fraction,
                                      (field ? field : 1) - type.bias() - type.mantissa);
  return bits >> type.exponent + type.mantissa & 1 ? -size : size;
}

// To 16 bits, rounding to nearest even.
inline Word encode(Type type, double value) {
  const Word infinity = (1 << type.exponent) - 1 << type.mantissa, sign = !!signbit(value) << 15;
  if (!isfinite(value)) return isnan(value) ? 0x7FFF : sign | infinity;
  const int least = 1 - type.bias(), power = value && ilogb(value) > least ? ilogb(value) : least;
  const Long steps = nearbyint(ldexp(fabs(value), type.mantissa - power));
  return sign | min((Long(power - least) << type.mantissa) + steps, infinity);
}

// Only for an f16 that fits.
inline Word to_e4m3(Word half) {
  for (Word code = 0; code < 0x7F; ++code) {
    if (decode(e4m3, code) == decode(f16, half & 0x7FFF)) return code | half >> 8 & 0x80;
  }
  return fault("a value is rounded to e4m3"), 0;
}

template <class F> Word each_half(Type type, Word a, Word b, Word c, F f) {
  auto half = [&](int shift) {
    return encode(type, f(double(decode(type, a >> shift & 0xFFFF)),
                          decode(type, b >> shift & 0xFFFF), decode(type, c >> shift & 0xFFFF)));
  };
  return half(0) | half(16) << 16;
}

inline Word lop3(Word a, Word b, Word c, Word table) {
  Word out = 0;
  for (int i = 0; i < 8; ++i)
    out |= table >> i & 1 ? (i & 4 ? a : ~a) & (i & 2 ? b : ~b) & (i & 1 ? c : ~c) : 0;
  return out;
}

inline Word prmt(Word low, Word high, Word selector) {
  Word out = __byte_perm(low, high, selector);
  for (int i = 0; i < 4; ++i) {
    if (selector >> 4 * i & 8)
      out = out & ~(0xFF << 8 * i) | (out >> 8 * i + 7 & 1) * 0xFF << 8 * i;
  }
  return out;
}

// Memory.

inline Byte* at(Word address, Word bytes, Word alignment) {
  if (address % alignment || Long(address) + bytes > shared_bytes) fault("a bad shared address");
  return shared + address;
}

template <class... T> void load(const void* from, int size, T&... to) {
  if (Long(from) % (size * sizeof...(T))) fault("a misaligned load");
  const Byte* next = static_cast<const Byte*>(from) - size;
  ((to = 0, memcpy(&to, next += size, size)), ...);
}

inline Word swizzled(Word address, Word line) {
  return address ^ (address >> 7 & line / 16 - 1) << 4;
}

struct Barrier {
  short expected, pending;
  int bytes : 31;
  Word phase : 1;

  bool count(int arrivals, int more_bytes) {
    pending -= arrivals, bytes += more_bytes;
    if (pending < 0) fault("too many arrivals");
    if (!pending && !bytes) pending = expected, phase ^= 1;
    return true;
  }
};

inline Barrier& barrier(Word address) { return *reinterpret_cast<Barrier*>(at(address, 8, 8)); }

inline Action copy(Word to, const void* from, Word bytes, Word read) {
  const Word alignment = min(bytes, 16);
  if (Long(from) % alignment || bytes % alignment) fault("a misaligned copy");
  Byte* target = at(to, bytes, alignment);
  memset(target, 0xFF, bytes);
  return [=] { return memset(target, 0, bytes), memcpy(target, from, read), false; };
}

inline void arrive_after_copies(Word address) {
  Queue& copies = self().copies;
  push(copies, [] { return true; });
  push(self().signals, [&copies, address, end = copies.end] {
    while (int(end - copies.first) > 0) finish_one(copies);
    return barrier(address).count(1, 0);
  });
}

inline void copy_bulk(Word to, const void* from, Word bytes, Word done) {
  if (bytes % 16) fault("a bulk copy of an odd size");
  copy(to, from, bytes, bytes);
  push(self().signals,
       [=] { return memcpy(shared + to, from, bytes), barrier(done).count(0, -bytes); });
}

// As card.py encodes it: 16-bit values, with the fastest axis first.
struct Map {
  Byte* start;
  long long line, shape[3], strides[3], box[3];

  Word bytes() const { return 2 * box[0] * box[1] * box[2]; }

  void move(Word address, int column, int row, int plane, bool store) const {
    at(address, bytes(), 8 * line);
    for (Word i = 0; i < bytes() / 2; ++i) {
      const Long x = column + i % box[0], y = row + i / box[0] % box[1],
                 z = plane + i / box[0] / box[1];
      Byte *near = shared + swizzled(address + 2 * i, line),
           *far = start + 2 * (x + y * strides[1] + z * strides[2]);
      const bool inside = x < shape[0] && y < shape[1] && z < shape[2];
      if (!store) memset(near, 0, 2);
      if (inside) memcpy(store ? far : near, store ? near : far, 2);
    }
  }
};

inline void load_box(Word to, const void* from, int column, int row, Word done) {
  const Map* map = static_cast<const Map*>(from);
  memset(at(to, map->bytes(), 128), 0xFF, map->bytes());
  push(self().signals, [=, map = *map] {
    return map.move(to, column, row, 0, false), barrier(done).count(0, -map.bytes());
  });
}

inline void store_box(const void* to, Word from, int column, int row, int plane = 0) {
  if (column < 0 || row < 0 || plane < 0) fault("a store starts before its tensor");
  push(self().stores, [=, map = *static_cast<const Map*>(to)] {
    return map.move(from, column, row, plane, true), false;
  });
}

template <class... T> void load_matrices(Word address, T&... to) {
  const Word *rows = exchange(address) + threadIdx.x % 32 / 4 - 8, quad = threadIdx.x % 4;
  (memcpy(&to, at(*(rows += 8), 16, 16) + 4 * quad, 4), ...);
}

// Matrix instructions. A line is 32 bytes along k.

struct Line {
  Byte bytes[32];
};

// The value of every code.
inline const float* values_of(Type type) {
  static float tables[f16.mantissa + 1][1 << 16];
  float* table = tables[type.mantissa];
  for (Word code = table[1] ? 1 << 16 : 0; code < 1 << 16; ++code) table[code] = decode(type, code);
  return table;
}

inline float dot(Type left, const Line& a, Type right, const Line& b) {
  const float *lefts = values_of(left), *rights = values_of(right);
  float sum = 0;
  for (int i = 0; i < 32; i += left.bytes()) {
    auto code = [&](const Line& line) {
      return line.bytes[i] | (left.bytes() > 1 ? line.bytes[i + 1] << 8 : 0);
    };
    sum += lefts[code(a)] * rights[code(b)];
  }
  return sum;
}

struct Fragment {
  Word at[4];
};

// The line that a quad holds in two of its registers.
inline Line held(const Fragment* lanes, int quad, int first, int second) {
  Line line;
  for (int i = 0; i < 8; ++i)
    memcpy(line.bytes + 4 * i, &lanes[4 * quad + i % 4].at[i < 4 ? first : second], 4);
  return line;
}

struct Rows {
  Line lines[2];
};

inline Rows rows_in(Fragment own) {
  const Fragment* lanes = exchange(own);
  return {held(lanes, threadIdx.x % 32 / 4, 0, 2), held(lanes, threadIdx.x % 32 / 4, 1, 3)};
}

inline void mma(Type type, float* sums, Fragment a, Fragment b) {
  const Rows rows = rows_in(a);
  const Fragment* columns = exchange(b);
  for (int j = 0; j < 4; ++j)
    sums[j] += dot(type, rows.lines[j / 2], type, held(columns, threadIdx.x % 4 * 2 + j % 2, 0, 1));
}

inline Line described(Long descriptor, Word row) {
  const Word size = 256 >> (descriptor >> 62), stride = 16 * (descriptor >> 32 & 0x3FFF);
  const Word start = 16 * (descriptor & 0x3FFF) + row / 8 * stride + row % 8 * size;
  Line line;
  for (int i = 0; i < 32; i += 16)
    memcpy(line.bytes + i, at(swizzled(start + i, size), 16, 16), 16);
  return line;
}

inline Rows rows_of(const Rows& rows, Word) { return rows; }
inline Rows rows_of(Long descriptor, Word row) {
  return {described(descriptor, row), described(descriptor, row + 8)};
}

// It reads shared memory only when the thread waits for it.
template <class A>
void wgmma(int width, Type left, Type right, float* sums, A a, Long b, bool add) {
  exchange(0);
  push(self().products, [=, thread = threadIdx.x % 128] {
    const Rows rows = rows_of(a, thread / 32 * 16 + thread % 32 / 4);
    for (int j = 0; j < width / 2; ++j) {
      const Line column = described(b, j / 4 * 8 + thread % 4 * 2 + j % 2);
      sums[j] = (add ? sums[j] : 0) + dot(left, rows.lines[j / 2 % 2], right, column);
    }
    return false;
  });
}

}  // namespace gpu
