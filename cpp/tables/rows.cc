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
// Asking for this much at once is quicker than a fault for each page.
constexpr size_t kGrowth = 256 * kKiB;
constexpr size_t kFewestSlots = 1024;

uint32_t tag_of(uint64_t hash) { return static_cast<uint32_t>(hash >> 32U); }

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

template <typename Accept>
size_t Rows::search(int64_t id, Accept is_it) const {
  const uint64_t hash = scatter(id);
  const uint32_t low = mask();
  for (uint32_t at = hash & low; size() > 0 && slots()[at] != 0; at = (at + 1) & low) {
    const uint32_t slot = slots()[at];
    if (((slot ^ tag_of(hash)) & ~low) == 0 && is_it((slot & low) - 1)) {
      return (slot & low) - 1;
    }
  }
  return size();
}

std::byte* Rows::find(int64_t id) const {
  const size_t number = search(id, [&](size_t each) { return id_at(each) == id; });
  return number < size() ? row_at(number) : nullptr;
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
  if (const size_t end = (number + 1) * stride_; end % kGrowth < stride_ && end >= kGrowth) {
    const size_t start = end - (end % kGrowth);
    cover(records_, start + kGrowth);
    records_.populate(start, kGrowth);
  }
  std::memcpy(record(number), &id, sizeof id);
  if (is_crowded) {
    std::fill_n(slots(), header().slots, 0);
  }
  for (size_t each = is_crowded ? 0 : number; each <= number; ++each) {
    if (each + kLead < number) {
      prefetch_slot(id_at(each + kLead));
    }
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
    __builtin_prefetch(slots() + (scatter(id) & mask()));
  }
}

void Rows::prefetch_row(int64_t id) const {
  if (const size_t number = search(id, [](size_t) { return true; }); number < size()) {
    for (size_t at = 0; at < std::min(stride_, 4 * kCacheLine); at += kCacheLine) {
      __builtin_prefetch(record(number) + at);
    }
  }
}

void Rows::map(size_t count) {
  cover(index_, header().slots * sizeof(uint32_t));
  cover(records_, count * stride_);
}

void Rows::enter(size_t number) const {
  const uint64_t hash = scatter(id_at(number));
  uint32_t at = hash & mask();
  while (slots()[at] != 0) {
    at = (at + 1) & mask();
  }
  slots()[at] = static_cast<uint32_t>(number + 1) | (tag_of(hash) & ~mask());
}

}  // namespace shoal
