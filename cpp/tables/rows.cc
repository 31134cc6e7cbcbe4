#include "tables/rows.h"

#include <algorithm>
#include <cstring>
#include <stdexcept>

#include "base/bytes.h"

namespace shoal {
namespace {

// The largest page that Linux uses.
constexpr size_t kPage = 64 * kKiB;
constexpr uint64_t kMaxRows = uint64_t{1} << 31U;
constexpr uint64_t kRecordsStart = kPage + (2 * kMaxRows * sizeof(uint32_t));
constexpr size_t kFewestSlots = 1024;

void cover(Mapping& mapping, size_t bytes) {
  if (mapping.size() < bytes) {
    mapping.grow(round_up(bytes + (bytes / 4), kPage));
  }
}

}  // namespace

Rows::Rows(int descriptor, uint64_t offset, size_t row_bytes)
    : stride_(sizeof(int64_t) + round_up(row_bytes, sizeof(int64_t))),
      header_(descriptor, offset, kPage),
      index_(descriptor, offset + kPage, kPage),
      records_(descriptor, offset + kRecordsStart, kPage) {}

int64_t Rows::id_at(size_t number) const {
  int64_t id = 0;
  std::memcpy(&id, record(number), sizeof id);
  return id;
}

std::byte* Rows::find(int64_t id) const {
  if (size() == 0) {
    return nullptr;
  }
  for (size_t at = home(id); slots()[at] != 0; at = (at + 1) & (header().slots - 1)) {
    if (id_at(slots()[at] - 1) == id) {
      return row_at(slots()[at] - 1);
    }
  }
  return nullptr;
}

std::byte* Rows::append(int64_t id) {
  const size_t number = size();
  if (number + 1 >= kMaxRows || (number + 1) * stride_ > (kPlotBytes - kRecordsStart) / 2) {
    throw std::length_error("a node holds at most 2^31 rows and 1 TiB of one table");
  }
  const bool is_crowded = 2 * (number + 1) > header().slots;
  if (is_crowded) {
    header().slots = std::max<uint64_t>(kFewestSlots, 2 * header().slots);
  }
  map(number + 1);
  std::memcpy(record(number), &id, sizeof id);
  if (is_crowded) {
    std::fill_n(slots(), header().slots, 0);
  }
  for (size_t each = is_crowded ? 0 : number; each <= number; ++each) {
    enter(each);
  }
  ++header().count;
  return row_at(number);
}

void Rows::truncate(size_t count) {
  records_.discard(round_up(count * stride_, kPage));
  header().count = count;
  if (count == 0) {
    index_.discard();
    header().slots = 0;
  }
}

void Rows::prefetch_slot(int64_t id) const {
  if (size() > 0) {
    __builtin_prefetch(slots() + home(id));
  }
}

void Rows::prefetch_row(int64_t id) const {
  if (const uint32_t slot = size() > 0 ? slots()[home(id)] : 0; slot != 0) {
    for (size_t at = 0; at < std::min(stride_, 4 * kCacheLine); at += kCacheLine) {
      __builtin_prefetch(record(slot - 1) + at);
    }
  }
}

void Rows::map(size_t count) {
  cover(index_, header().slots * sizeof(uint32_t));
  cover(records_, count * stride_);
}

void Rows::enter(size_t number) const {
  size_t at = home(id_at(number));
  while (slots()[at] != 0) {
    at = (at + 1) & (header().slots - 1);
  }
  slots()[at] = static_cast<uint32_t>(number + 1);
}

}  // namespace shoal
