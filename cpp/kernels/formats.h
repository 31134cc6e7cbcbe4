#pragma once

#include <array>
#include <cmath>
#include <complex>
#include <cstddef>
#include <cstdint>
#include <cstring>
#include <limits>
#include <type_traits>

#include "kernels/half.h"

// A format says how elements are stored (`Stored`), what they accumulate in (`Value`), how a tile
// of them is loaded and stored, and how one is scaled.

namespace shoal::formats {

// Two tiles must fit in the vector registers.
template <typename Value>
using Tile = std::array<Value, 256 / sizeof(Value)>;

// Tensors need not be aligned.
template <typename T>
T read(const std::byte* from, size_t index) {
  T value;
  std::memcpy(&value, from + (index * sizeof(T)), sizeof(T));
  return value;
}

template <typename T>
void write(std::byte* to, size_t index, T value) {
  std::memcpy(to + (index * sizeof(T)), &value, sizeof(T));
}

template <typename S, typename V, V (*Widen)(S), S (*Narrow)(V)>
struct Converting {
  using Stored = S;
  using Value = V;

  static void load(const std::byte* from, Tile<Value>& values) {
    for (size_t i = 0; i < values.size(); ++i) {
      values[i] = Widen(read<Stored>(from, i));
    }
  }
  static void store(const Tile<Value>& values, std::byte* to) {
    for (size_t i = 0; i < values.size(); ++i) {
      write(to, i, Narrow(values[i]));
    }
  }
};

template <typename To, typename From>
To cast(From value) {
  return static_cast<To>(value);
}

template <typename S, typename V = S>
using Casting = Converting<S, V, cast<V, S>, cast<S, V>>;

template <typename Real>
class FloatScale {
 public:
  FloatScale(double factor, int divisor) : factor_(static_cast<Real>(factor / divisor)) {}
  [[nodiscard]] bool changes() const { return factor_ != 1; }
  template <typename Value>
  Value operator()(Value value) const {
    return value * factor_;
  }

 private:
  Real factor_;
};

// Integers scale in float64 and are then truncated toward zero.
template <typename Wide>
class IntegerScale {
 public:
  IntegerScale(double factor, int divisor) : factor_(factor), divisor_(divisor) {}
  [[nodiscard]] bool changes() const { return factor_ != divisor_; }
  Wide operator()(Wide value) const {
    using Limits = std::numeric_limits<Wide>;
    const double scaled = static_cast<double>(value) * factor_ / divisor_;
    if (scaled >= static_cast<double>(Limits::max())) {
      return Limits::max();
    }
    return scaled > static_cast<double>(Limits::min()) ? static_cast<Wide>(scaled) : Limits::min();
  }

 private:
  double factor_;
  double divisor_;
};

struct NoScale {
  NoScale(double /*factor*/, int /*divisor*/) {}
  [[nodiscard]] static bool changes() { return false; }
  template <typename Value>
  Value operator()(Value value) const {
    return value;
  }
};

template <typename Real>
struct Float : Casting<Real> {
  using Scale = FloatScale<Real>;
};

template <typename Real>
struct Complex : Casting<std::complex<Real>> {
  using Scale = FloatScale<Real>;
};

struct BFloat16 : Converting<uint16_t, float, from_bfloat16, to_bfloat16> {
  using Scale = FloatScale<float>;
};

struct Float16 : Converting<uint16_t, float, from_float16, to_float16> {
  using Scale = FloatScale<float>;
};

template <typename Int>
struct Integer : Casting<Int> {
  using Scale = NoScale;
};

// Accumulates in 64 bits, so that the average of narrow integers does not overflow on the way.
template <typename Int,
          typename Wide = std::conditional_t<std::is_signed_v<Int>, int64_t, uint64_t>>
struct ScaledInteger : Casting<Int, Wide> {
  using Scale = IntegerScale<Wide>;
};

// Rounds as float64 arithmetic would, where that holds integers exactly, so that 0.7 * 10 is 7.
template <typename Int>
Int truncated(long double value) {
  using Limits = std::numeric_limits<Int>;
  value = std::abs(value) < 0x1p53L ? static_cast<double>(value) : value;
  if (value >= Limits::max()) {
    return Limits::max();
  }
  return value > Limits::min() ? static_cast<Int>(value) : Limits::min();
}

// For weighted sums. A long double holds every 64-bit integer.
template <typename Int>
struct WeighedInteger : Converting<Int, long double, cast<long double, Int>, truncated<Int>> {
  using Scale = NoScale;
};

inline int64_t count_of(uint8_t flag) { return flag != 0 ? 1 : 0; }
inline uint8_t flag_of(int64_t count) { return count != 0 ? 1 : 0; }

struct ScaledBool : Converting<uint8_t, int64_t, count_of, flag_of> {
  using Scale = IntegerScale<int64_t>;
};

}  // namespace shoal::formats
