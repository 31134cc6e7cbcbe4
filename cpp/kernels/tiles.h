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
    Loop loop(reduction);
    const size_t bytes = reduction.bytes;
    for (size_t offset = 0; offset < bytes; offset += kTileBytes) {
      loop.reduce_tile(offset, std::min(kTileBytes, bytes - offset));
    }
  }

 private:
  using Value = typename Format::Value;
  using Scale = typename Format::Scale;
  using Tile = formats::Tile<Value>;
  static constexpr size_t kTileBytes = std::tuple_size_v<Tile> * sizeof(typename Format::Stored);

  explicit Loop(const Reduction& reduction)
      : sources_(reduction.sources),
        outputs_(reduction.outputs),
        prescale_(reduction.prescale, 1),
        postscale_(reduction.postscale, reduction.divisor) {}

  static void scale(const Scale& by, Tile& values) {
    if (by.changes()) {
      for (Value& value : values) {
        value = by(value);
      }
    }
  }

  // The last, short tile passes through `padded_`, so that every loop has a fixed length.
  void load(const std::byte* from, size_t bytes, Tile& values) {
    prefetch_ahead<kTileBytes>(from);
    if (bytes < kTileBytes) [[unlikely]] {
      padded_.fill(std::byte{0});
      from = static_cast<const std::byte*>(std::memcpy(padded_.data(), from, bytes));
    }
    Format::load(from, values);
    scale(prescale_, values);
  }

  void store(const Tile& values, std::byte* to, size_t bytes) {
    Format::store(values, bytes < kTileBytes ? padded_.data() : to);
    if (bytes < kTileBytes) [[unlikely]] {
      std::memcpy(to, padded_.data(), bytes);
    }
  }

  void reduce_tile(size_t offset, size_t bytes) {
    alignas(64) Tile result;
    load(sources_[0] + offset, bytes, result);
    for (const std::byte* source : sources_.subspan(1)) {
      alignas(64) Tile next;
      load(source + offset, bytes, next);
      for (size_t i = 0; i < next.size(); ++i) {
        result[i] = Op::apply(result[i], next[i]);
      }
    }
    scale(postscale_, result);
    for (std::byte* output : outputs_) {
      store(result, output + offset, bytes);
    }
  }

  std::span<const std::byte* const> sources_;
  std::span<std::byte* const> outputs_;
  Scale prescale_;
  Scale postscale_;
  std::array<std::byte, kTileBytes> padded_;
};

}  // namespace shoal::tiles
