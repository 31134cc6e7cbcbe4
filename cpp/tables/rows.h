#pragma once

#include <array>
#include <atomic>
#include <cstddef>
#include <cstdint>
#include <cstring>
#include <limits>
#include <span>

#include "base/bell.h"
#include "base/mapping.h"

namespace shoal {

// Spreads any ids evenly. It is the same in every release, since it places rows and seeds them.
constexpr uint64_t scatter(uint64_t word) {
  word = (word ^ (word >> 30U)) * 0xBF58476D1CE4E5B9;
  word = (word ^ (word >> 27U)) * 0x94D049BB133111EB;
  return word ^ (word >> 31U);
}

// Ids are looked up so many at a time, which lets their cache misses overlap. The rows of many more
// would leave the first-level cache before they are used.
constexpr size_t kLookedUpAtOnce = 64;

// Rows by id, in an allocation of a sparse file that several processes map. All zeros is empty. The
// rows lie one after another, each behind its id, so an entry costs 16 to 24 bytes beside its
// values.
//
// One thread at a time may use an allocation, and calls `catch_up` first.
class Rows {
 public:
  struct Header {
    std::atomic<uint32_t> lock;
    Bell unlocked;
    uint64_t count;
    uint64_t slots;
    // Up to here the records have their pages.
    uint64_t warm_bytes;
  };

  static constexpr uint64_t kAllocationBytes = uint64_t{1} << 41U;
  static constexpr uint32_t kAbsent = std::numeric_limits<uint32_t>::max();
  using Numbers = std::array<uint32_t, kLookedUpAtOnce>;

  Rows(int descriptor, uint64_t offset, size_t row_bytes);

  [[nodiscard]] Header& header() const { return *reinterpret_cast<Header*>(header_.data()); }
  [[nodiscard]] size_t size() const { return header().count; }
  [[nodiscard]] int64_t id_at(size_t number) const {
    int64_t id = 0;
    std::memcpy(&id, record(number), sizeof id);
    return id;
  }
  [[nodiscard]] std::byte* row_at(size_t number) const { return record(number) + sizeof(int64_t); }

  // Maps what other processes have added.
  void catch_up() { map(size()); }
  // The row's number, or kAbsent. Its address lasts only until the next `append`.
  [[nodiscard]] uint32_t find(int64_t id) const;
  // The same for up to `kLookedUpAtOnce` ids, whose rows it also brings into the cache.
  [[nodiscard]] Numbers find(std::span<const int64_t> ids) const;
  // For an id that is not here.
  uint32_t append(int64_t id);
  // Gives back the memory of the rows from this one on. `clear` must follow before any `find`.
  void give_back_from(size_t number);
  // Keeps the memory for up to so many rows, since new pages cost more than the rows' arithmetic.
  void clear(size_t spare_rows);

 private:
  [[nodiscard]] std::byte* record(size_t number) const {
    return records_.data() + (number * stride_);
  }
  // Each is a row's number plus one. The bits above that are from its id's hash, which spares a
  // search the cache misses for other rows.
  [[nodiscard]] uint32_t* slots() const { return reinterpret_cast<uint32_t*>(index_.data()); }
  [[nodiscard]] uint32_t mask() const { return static_cast<uint32_t>(header().slots - 1); }
  // The number of the first row that `is_it` accepts among those with this hash's bits, or kAbsent.
  template <typename Accept>
  uint32_t search(uint64_t hash, Accept is_it) const;
  void map(size_t count);
  void enter(size_t number) const;
  void double_index();

  size_t stride_;
  Mapping header_;
  Mapping index_;
  Mapping records_;
};

}  // namespace shoal
