#pragma once

#include <algorithm>
#include <array>
#include <cmath>
#include <cstddef>
#include <cstring>
#include <type_traits>

#include "base/bytes.h"
#include "kernels/formats.h"
#include "kernels/kernels.h"

// The one reduction loop. It takes a tile from each source in turn and keeps the running result in
// registers, so memory is passed over once however many sources there are. It names no instruction
// set: kernels.cc compiles it once for each.

namespace shoal::tiles {

// The hardware's own prefetching stops at the end of each page. Further ahead than this, the lines
// of many sources would push each other out of the first-level cache.
constexpr size_t kPrefetchDistance = 1024;

template <size_t Bytes>
void prefetch_ahead(const std::byte* position) {
  for (size_t line = 0; line < Bytes; line += kCacheLine) {
    __builtin_prefetch(position + kPrefetchDistance + line);
  }
}

// Reading memory and another core's cache side by side keeps more loads in flight than two copies.
inline void exchange(const Exchange exchange) {
  constexpr size_t kBytes = 4 * kCacheLine;
  const auto move = [&](size_t offset, size_t bytes) {
    std::memcpy(exchange.outgoing + offset, exchange.buffer + offset, bytes);
    std::memcpy(exchange.buffer + offset, exchange.incoming + offset, bytes);
  };
  size_t offset = 0;
  for (; offset + kBytes <= exchange.bytes; offset += kBytes) {
    prefetch_ahead<kBytes>(exchange.buffer + offset);
    prefetch_ahead<kBytes>(exchange.incoming + offset);
    move(offset, kBytes);
  }
  move(offset, exchange.bytes - offset);
}

// Integers wrap around, which C++ promises only of unsigned arithmetic.
template <typename T>
auto wrapping(T value) {
  if constexpr (std::is_integral_v<T>) {
    return static_cast<std::make_unsigned_t<decltype(+value)>>(value);
  } else {
    return value;
  }
}

struct Add {
  template <typename T>
  static T apply(T a, T b) {
    return static_cast<T>(wrapping(a) + wrapping(b));
  }
};

// Adds the sources by their weights.
struct Weigh : Add {};
// Adds them, and divides by their number.
struct Mean : Add {};

struct Multiply {
  template <typename T>
  static T apply(T a, T b) {
    return static_cast<T>(wrapping(a) * wrapping(b));
  }
};

// A NaN on either side wins.
struct Min {
  template <typename T>
  static T apply(T a, T b) {
    return b < a || std::isnan(b) ? b : a;
  }
};

struct Max {
  template <typename T>
  static T apply(T a, T b) {
    return b > a || std::isnan(b) ? b : a;
  }
};

template <typename Format, typename Op>
class Loop {
 public:
  static void run(const Reduction& reduction) {
    const Loop loop(reduction);
    const size_t rest = reduction.bytes % kTileBytes;
    const size_t whole = reduction.bytes - rest;
    // With no test of the factors inside the loop, the tiles stay in registers.
    if (loop.weigh_pair(whole)) {
      // That was the commonest case, which needs no loop over the sources.
    } else if (kMixes || !loop.prescale_.changes()) {
      for (size_t offset = 0; offset < whole; offset += kTileBytes) {
        loop.template reduce_tile<false, false>(offset, kTileBytes);
      }
    } else {
      for (size_t offset = 0; offset < whole; offset += kTileBytes) {
        loop.template reduce_tile<!kMixes, false>(offset, kTileBytes);
      }
    }
    if (rest > 0) {
      loop.template reduce_tile<!kMixes, true>(whole, rest);
    }
  }

 private:
  using Value = typename Format::Value;
  using Scale = typename Format::Scale;
  using Tile = formats::Tile<Value>;
  static constexpr size_t kTileBytes = std::tuple_size_v<Tile> * sizeof(typename Format::Stored);
  static constexpr bool kMixes = std::is_same_v<Op, Weigh> || std::is_same_v<Op, Mean>;

  explicit Loop(const Reduction& reduction)
      : sources_(reduction.sources),
        outputs_(reduction.outputs),
        weights_(reduction.weights),
        prescale_(reduction.prescale, 1),
        postscale_(reduction.postscale, reduction.divisor) {}

  static void scale(const Scale& by, Tile& values) {
    if (by.changes()) {
      for (Value& value : values) {
        value = by(value);
      }
    }
  }

  [[nodiscard]] bool weigh_pair(size_t bytes) const {
    if constexpr (std::is_same_v<Op, Weigh> && std::is_same_v<Value, typename Format::Stored>) {
      if (sources_.size() == 2 && outputs_.size() == 1) {
        const std::array from{sources_[0], sources_[1]};
        const std::array weights{static_cast<Value>(weights_[0]), static_cast<Value>(weights_[1])};
        std::byte* const to = outputs_[0];
        const size_t count = bytes / sizeof(Value);
#if defined(__GNUC__) && !defined(__clang__)
#pragma GCC ivdep
#pragma GCC unroll 4
#endif
        for (size_t i = 0; i < count; ++i) {
          formats::write(to, i,
                         (formats::read<Value>(from[0], i) * weights[0]) +
                             (formats::read<Value>(from[1], i) * weights[1]));
        }
        return true;
      }
    }
    return false;
  }

  // The last, short tile is padded, so that every loop has a fixed length.
  template <bool Prescales, bool IsShort>
  void load(size_t source, size_t offset, size_t bytes, Tile& values) const {
    const std::byte* from = sources_[source] + offset;
    if constexpr (IsShort) {
      std::array<std::byte, kTileBytes> padded{};
      std::memcpy(padded.data(), from, bytes);
      Format::load(padded.data(), values);
    } else {
      prefetch_ahead<kTileBytes>(from);
      Format::load(from, values);
    }
    if constexpr (Prescales) {
      scale(prescale_, values);
    }
    if constexpr (std::is_same_v<Op, Weigh>) {
      const auto weight = static_cast<Value>(weights_[source]);
      for (Value& value : values) {
        value *= weight;
      }
    }
  }

  template <bool Prescales, bool IsShort>
  void reduce_tile(size_t offset, size_t bytes) const {
    alignas(64) Tile result;
    load<Prescales, IsShort>(0, offset, bytes, result);
    for (size_t source = 1; source < sources_.size(); ++source) {
      alignas(64) Tile next;
      load<Prescales, IsShort>(source, offset, bytes, next);
      for (size_t i = 0; i < next.size(); ++i) {
        result[i] = Op::apply(result[i], next[i]);
      }
    }
    if constexpr (std::is_same_v<Op, Mean>) {
      const auto count = static_cast<Value>(sources_.size());
      for (Value& value : result) {
        value /= count;
      }
    } else if constexpr (!kMixes) {
      scale(postscale_, result);
    }
    for (std::byte* output : outputs_) {
      if constexpr (IsShort) {
        std::array<std::byte, kTileBytes> padded;
        Format::store(result, padded.data());
        std::memcpy(output + offset, padded.data(), bytes);
      } else {
        Format::store(result, output + offset);
      }
    }
  }

  std::span<const std::byte* const> sources_;
  std::span<std::byte* const> outputs_;
  std::span<const double> weights_;
  Scale prescale_;
  Scale postscale_;
};

}  // namespace shoal::tiles
