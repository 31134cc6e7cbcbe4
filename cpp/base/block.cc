#include "base/block.h"

#include <sys/mman.h>

#include "base/bytes.h"

namespace shoal {
namespace {

constexpr size_t kHugePage = 2 * kMiB;
// From here on malloc maps fresh pages for every block, and faulting them in one by one costs more
// than filling them.
constexpr size_t kAlwaysMapped = 32 * kMiB;

}  // namespace

Block::Block(size_t bytes) : size_(bytes) {
  const size_t alignment = bytes >= kAlwaysMapped ? kHugePage : kCacheLine;
  const size_t padded = round_up(std::max<size_t>(bytes, 1), alignment);
  data_.reset(static_cast<std::byte*>(std::aligned_alloc(alignment, padded)));
  if (data_ && alignment == kHugePage) {
    madvise(data_.get(), padded, MADV_HUGEPAGE);
  }
}

}  // namespace shoal
