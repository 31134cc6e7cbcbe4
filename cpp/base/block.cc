#include "base/block.h"

#include <sys/mman.h>

#include <array>
#include <atomic>
#include <cstring>

#include "base/bytes.h"

namespace shoal {
namespace {

constexpr size_t kHugePage = 2 * kMiB;
// From here on malloc may map fresh pages for a block, and faulting them in one by one costs more
// than filling them.
constexpr size_t kWorthKeeping = 128 * kKiB;
// Rounding a smaller block up to huge pages would waste too much of it.
constexpr size_t kWorthHugePages = 8 * kMiB;
constexpr size_t kWorthLending = 32 * kMiB;
constexpr int kMadviseFree = 8;  // Older headers lack MADV_FREE.

// The last two blocks worth keeping that were freed, since a loop asks for the same sizes again.
// Each starts with its size. The kernel may take back the rest of one that is worth lending.
std::array<std::atomic<std::byte*>, 2> spares;

std::byte* take_spare(size_t bytes) {
  for (auto& spare : spares) {
    if (std::byte* data = spare.exchange(nullptr)) {
      if (std::memcmp(data, &bytes, sizeof bytes) == 0) {
        return data;
      }
      std::free(spare.exchange(data));
    }
  }
  return nullptr;
}

}  // namespace

Block::Block(size_t bytes) : size_(bytes) {
  const size_t alignment = bytes >= kWorthHugePages ? kHugePage : kCacheLine;
  const size_t padded = round_up(std::max<size_t>(bytes, 1), alignment);
  std::byte* data = padded >= kWorthKeeping ? take_spare(padded) : nullptr;
  if (data == nullptr) {
    data = static_cast<std::byte*>(std::aligned_alloc(alignment, padded));
    if (data != nullptr && alignment == kHugePage) {
      madvise(data, padded, MADV_HUGEPAGE);
    }
  }
  data_ = {data, Free{.spare_bytes = padded >= kWorthKeeping ? padded : 0}};
}

void Block::Free::operator()(std::byte* data) const {
  if (spare_bytes > 0) {
    std::memcpy(data, &spare_bytes, sizeof spare_bytes);
    if (spare_bytes >= kWorthLending) {
      madvise(data + kHugePage, spare_bytes - kHugePage, kMadviseFree);
    }
    data = spares[1].exchange(spares[0].exchange(data));
  }
  std::free(data);
}

}  // namespace shoal
