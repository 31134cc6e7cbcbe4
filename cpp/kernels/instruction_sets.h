#pragma once

#ifdef __x86_64__
#include <immintrin.h>
#endif

#include "kernels/formats.h"
#include "kernels/tiles.h"

// `run` inlines the whole loop into a function that may use the set's instructions. Nothing else in
// the build may, so one binary runs on any processor of its architecture.

namespace shoal::instruction_sets {

struct Portable {
  using Float16 = formats::Float16;

  template <typename Format, typename Op>
  [[gnu::flatten]] static void run(const Reduction& reduction) {
    tiles::Loop<Format, Op>::run(reduction);
  }

  static void exchange(const Exchange& exchange) { tiles::exchange(exchange); }
};

#ifdef __x86_64__

// Compilers do not find the conversion instructions by themselves.
struct Avx2Float16 : formats::Float16 {
  static constexpr size_t kLanes = 8;

  [[gnu::target("avx2,f16c")]] static void load(const std::byte* from,
                                                formats::Tile<float>& values) {
    for (size_t i = 0; i < values.size(); i += kLanes) {
      const auto* halves = reinterpret_cast<const __m128i*>(from + (i * sizeof(Stored)));
      _mm256_storeu_ps(&values[i], _mm256_cvtph_ps(_mm_loadu_si128(halves)));
    }
  }

  [[gnu::target("avx2,f16c")]] static void store(const formats::Tile<float>& values,
                                                 std::byte* to) {
    for (size_t i = 0; i < values.size(); i += kLanes) {
      _mm_storeu_si128(reinterpret_cast<__m128i*>(to + (i * sizeof(Stored))),
                       _mm256_cvtps_ph(_mm256_loadu_ps(&values[i]), _MM_FROUND_TO_NEAREST_INT));
    }
  }
};

struct Avx2 {
  using Float16 = Avx2Float16;

  static bool supported() {
    return __builtin_cpu_supports("avx2") && __builtin_cpu_supports("f16c");
  }

  template <typename Format, typename Op>
  [[gnu::target("avx2,f16c"), gnu::flatten]] static void run(const Reduction& reduction) {
    tiles::Loop<Format, Op>::run(reduction);
  }

  [[gnu::target("avx2"), gnu::flatten]] static void exchange(const Exchange& exchange) {
    tiles::exchange(exchange);
  }
};

// As wide as the arithmetic around it: a load stalls if it spans two recent, narrower stores.
struct Avx512Float16 : formats::Float16 {
  static constexpr size_t kLanes = 16;
  static constexpr __mmask16 kAll = 0xFFFF;

  [[gnu::target("avx512f,f16c")]] static void load(const std::byte* from,
                                                   formats::Tile<float>& values) {
    for (size_t i = 0; i < values.size(); i += kLanes) {
      const auto* halves = reinterpret_cast<const __m256i*>(from + (i * sizeof(Stored)));
      _mm512_storeu_ps(&values[i], _mm512_maskz_cvtph_ps(kAll, _mm256_loadu_si256(halves)));
    }
  }

  [[gnu::target("avx512f,f16c")]] static void store(const formats::Tile<float>& values,
                                                    std::byte* to) {
    for (size_t i = 0; i < values.size(); i += kLanes) {
      _mm256_storeu_si256(
          reinterpret_cast<__m256i*>(to + (i * sizeof(Stored))),
          _mm512_maskz_cvtps_ph(kAll, _mm512_loadu_ps(&values[i]), _MM_FROUND_TO_NEAREST_INT));
    }
  }
};

struct Avx512 {
  using Float16 = Avx512Float16;

  static bool supported() {
    return Avx2::supported() && __builtin_cpu_supports("avx512f") &&
           __builtin_cpu_supports("avx512bw") && __builtin_cpu_supports("avx512dq") &&
           __builtin_cpu_supports("avx512vl");
  }

  template <typename Format, typename Op>
  [[gnu::target("avx512f,avx512bw,avx512dq,avx512vl,f16c"), gnu::flatten]] static void run(
      const Reduction& reduction) {
    tiles::Loop<Format, Op>::run(reduction);
  }

  [[gnu::target("avx512f"), gnu::flatten]] static void exchange(const Exchange& exchange) {
    tiles::exchange(exchange);
  }
};

#endif

}  // namespace shoal::instruction_sets
