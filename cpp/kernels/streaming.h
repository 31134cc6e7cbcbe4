#pragma once

#ifdef __x86_64__
#include <emmintrin.h>
#endif

#include <algorithm>
#include <cstddef>
#include <cstdint>
#include <cstring>

#include "base/bytes.h"

namespace shoal {

// A result of this size leaves the cache before anyone reads it.
constexpr size_t kBeyondCache = 8 * kMiB;

// Copies without first reading the target's lines into the cache, which memcpy would for a piece
// this small. That is a third of the traffic to memory.
inline void copy_past_cache(std::byte* to, const std::byte* from, size_t bytes) {
#ifdef __x86_64__
  const size_t head = std::min(bytes, -reinterpret_cast<uintptr_t>(to) % kCacheLine);
  const size_t end = bytes - ((bytes - head) % kCacheLine);
  std::memcpy(to, from, head);
  for (size_t line = head; line < end; line += kCacheLine) {
    for (size_t at = line; at < line + kCacheLine; at += sizeof(__m128i)) {
      _mm_stream_si128(reinterpret_cast<__m128i*>(to + at),
                       _mm_loadu_si128(reinterpret_cast<const __m128i*>(from + at)));
    }
  }
  std::memcpy(to + end, from + end, bytes - end);
  _mm_sfence();
#else
  std::memcpy(to, from, bytes);
#endif
}

// Copies one piece of a result that is `total_bytes` long.
inline void copy_to_output(std::byte* to, const std::byte* from, size_t bytes, size_t total_bytes) {
  if (total_bytes >= kBeyondCache) {
    copy_past_cache(to, from, bytes);
  } else {
    std::memcpy(to, from, bytes);
  }
}

}  // namespace shoal
