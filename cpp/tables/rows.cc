#include "tables/rows.h"

#include <algorithm>
#include <bit>
#include <cstring>
#include <stdexcept>

#include "base/bytes.h"

namespace shoal {
namespace {

constexpr uint64_t kMaxRows = uint64_t{1} << 31U;
constexpr uint64_t kRecordsStart = kLargestPage + (2 * kMaxRows * sizeof(uint32_t));
// Asking for this much at once is quicker than a fault for each page.
constexpr size_t kGrowth = 256 * kKiB;
constexpr size_t kFewestSlots = 1024;

uint32_t tag_of(uint64_t hash) { return static_cast<uint32_t>(hash >> 32U); }

void cover(Mapping& mapping, size_t bytes) {
  if (mapping.size() < bytes) {
    mapping.grow(round_up(bytes + (bytes / 4), kLargestPage));
  }
}

}  // namespace

Rows::Rows(int descriptor, uint64_t offset, size_t row_bytes)
    : stride_(sizeof(int64_t) + round_up(row_bytes, sizeof(int64_t))),
      header_(descriptor, offset, kLargestPage),
      index_(descriptor, offset + kLargestPage, kLargestPage),
      records_(descriptor, offset + kRecordsStart, kLargestPage) {}

template <typename Accept>
uint32_t Rows::search(uint64_t hash, Accept is_it) const {
  const uint32_t low = mask();
  const uint32_t* index = slots();
  for (uint32_t at = hash & low; index[at] != 0; at = (at + 1) & low) {
    if (((index[at] ^ tag_of(hash)) & ~low) == 0 && is_it((index[at] & low) - 1)) {
      return (index[at] & low) - 1;
    }
  }
  return kAbsent;
}

uint32_t Rows::find(int64_t id) const {
  return size() == 0 ? kAbsent
                     : search(scatter(id), [&](size_t each) { return id_at(each) == id; });
}

// Each pass starts the loads that the next one needs.
Rows::Numbers Rows::find(std::span<const int64_t> ids) const {
  Numbers numbers;
  numbers.fill(kAbsent);
  if (size() == 0) {
    return numbers;
  }
  for (const int64_t id : ids) {
    __builtin_prefetch(slots() + (scatter(id) & mask()));
  }
  for (size_t at = 0; at < ids.size(); ++at) {
    numbers[at] = search(scatter(ids[at]), [](size_t) { return true; });
    if (numbers[at] != kAbsent) {
      const size_t bytes = std::min(stride_, 4 * kCacheLine);
      for (size_t line = 0; line < bytes; line += kCacheLine) {
        __builtin_prefetch(record(numbers[at]) + line);
      }
    }
  }
  for (size_t at = 0; at < ids.size(); ++at) {
    if (numbers[at] != kAbsent && id_at(numbers[at]) != ids[at]) {
      numbers[at] = find(ids[at]);
    }
  }
  return numbers;
}

uint32_t Rows::append(int64_t id) {
  const size_t number = size();
  const size_t end = (number + 1) * stride_;
  if (number + 1 >= kMaxRows || end > (kAllocationBytes - kRecordsStart) / 2) {
    throw std::length_error("a node holds at most 2^31 rows and 1 TiB of one table");
  }
  if (2 * (number + 1) > header().slots) {
    double_index();
  }
  cover(records_, end);
  // A small table takes no more than it needs.
  if (end > header().warm_bytes && end > kGrowth) {
    const size_t start = end - (end % kGrowth);
    cover(records_, start + kGrowth);
    records_.populate(start, kGrowth);
    header().warm_bytes = start + kGrowth;
  }
  std::memcpy(record(number), &id, sizeof id);
  enter(number);
  ++header().count;
  return static_cast<uint32_t>(number);
}

void Rows::give_back_from(size_t number) {
  const size_t start = round_up(number * stride_, kLargestPage);
  if (start < std::max<size_t>(header().warm_bytes, size() * stride_)) {
    cover(records_, header().warm_bytes);
    records_.discard(start);
    header().warm_bytes = start;
  }
  header().count = std::min(number, size());
}

void Rows::clear(size_t spare_rows) {
  give_back_from(spare_rows);
  header().count = 0;
  header().slots = std::min<uint64_t>(header().slots, std::bit_floor(2 * spare_rows));
  index_.discard(round_up(header().slots * sizeof(uint32_t), kLargestPage));
  std::fill_n(slots(), header().slots, 0);
}

void Rows::double_index() {
  header().slots = std::max<uint64_t>(kFewestSlots, 2 * header().slots);
  map(size());
  index_.populate(0, header().slots * sizeof(uint32_t));
  std::fill_n(slots(), header().slots, 0);
  for (size_t number = 0; number < size(); ++number) {
    if (number + kLookedUpAtOnce < size()) {
      __builtin_prefetch(slots() + (scatter(id_at(number + kLookedUpAtOnce)) & mask()));
    }
    enter(number);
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
