#pragma once

#include <array>
#include <bit>
#include <cstddef>
#include <cstdint>
#include <optional>
#include <vector>

#include "base/bytes.h"

namespace shoal {

// Hands out places in a rank's eager buffer, in powers of two. The place freed last is given out
// first, since it is still in a cache.
class SizeClassAllocator {
 public:
  explicit SizeClassAllocator(size_t capacity) : capacity_(capacity) {}

  std::optional<uint32_t> allocate(size_t bytes) {
    auto& spare = spare_.at(size_class(bytes));
    const size_t size = size_t{1} << size_class(bytes);
    if (spare.empty() && used_ + size > capacity_ && live_ == 0) {
      // All the room is cut up into other sizes.
      spare_ = {};
      used_ = 0;
    }
    if (spare.empty()) {
      // A copy between different places in a page is slower.
      used_ = size >= kAlignedFrom ? round_up(used_, 4 * kKiB) : used_;
      if (used_ + size > capacity_) {
        return std::nullopt;
      }
      spare.push_back(static_cast<uint32_t>(used_));
      used_ += size;
    }
    const uint32_t offset = spare.back();
    spare.pop_back();
    ++live_;
    return offset;
  }

  void release(uint32_t offset, size_t bytes) {
    spare_.at(size_class(bytes)).push_back(offset);
    --live_;
  }

 private:
  static constexpr size_t kAlignedFrom = 64 * kKiB;

  static size_t size_class(size_t bytes) { return std::bit_width(std::max(bytes, kCacheLine) - 1); }

  size_t capacity_;
  size_t used_ = 0;
  size_t live_ = 0;
  std::array<std::vector<uint32_t>, 32> spare_;
};

}  // namespace shoal
