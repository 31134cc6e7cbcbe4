#pragma once

#include <atomic>
#include <cstddef>
#include <cstdint>

#include "base/bell.h"
#include "base/mapping.h"

namespace shoal {

// Spreads any ids evenly. It is the same in every release, since it places rows and seeds them.
constexpr uint64_t scatter(uint64_t word) {
  word = (word ^ (word >> 30U)) * 0xBF58476D1CE4E5B9;
  word = (word ^ (word >> 27U)) * 0x94D049BB133111EB;
  return word ^ (word >> 31U);
}

// Ids between a prefetch and its use.
constexpr size_t kLead = 8;

// Rows by id, in a plot of a sparse file that several processes map. All zeros is empty. The rows
// lie one after another, each behind its id, so an entry costs 16 to 24 bytes beside its values.
//
// One thread at a time may use a plot, and calls `catch_up` first.
class Rows {
 public:
  struct Header {
    std::atomic<uint32_t> lock;
    Bell unlocked;
    uint64_t count;
    uint64_t slots;
  };

  static constexpr uint64_t kPlotBytes = uint64_t{1} << 41U;

  Rows(int descriptor, uint64_t offset, size_t row_bytes);

  [[nodiscard]] Header& header() const { return *reinterpret_cast<Header*>(header_.data()); }
  [[nodiscard]] size_t size() const { return header().count; }
  [[nodiscard]] int64_t id_at(size_t number) const;
  [[nodiscard]] std::byte* row_at(size_t number) const { return record(number) + sizeof(int64_t); }

  // Maps what other processes have added.
  void catch_up() { map(size()); }
  // Null if there is none. Rows stay where they are until the next `append`.
  [[nodiscard]] std::byte* find(int64_t id) const;
  // For an id that is not here.
  std::byte* append(int64_t id);
  // Gives back the memory of the rows from this one on. Only `truncate(0)` leaves `find` usable.
  void truncate(size_t count);

  // Call these in turn, some ids ahead of `find`.
  void prefetch_slot(int64_t id) const;
  void prefetch_row(int64_t id) const;

 private:
  [[nodiscard]] std::byte* record(size_t number) const {
    return records_.data() + (number * stride_);
  }
  // Each is a row's number plus one. The bits above that are from its id's hash, which spares a
  // search the cache misses for other rows.
  [[nodiscard]] uint32_t* slots() const { return reinterpret_cast<uint32_t*>(index_.data()); }
  [[nodiscard]] uint32_t mask() const { return static_cast<uint32_t>(header().slots - 1); }
  // The number of the first row that `is_it` accepts among those with this id's bits, or the size.
  template <typename Accept>
  size_t search(int64_t id, Accept is_it) const;
  void map(size_t count);
  void enter(size_t number) const;

  size_t stride_;
  Mapping header_;
  Mapping index_;
  Mapping records_;
};

}  // namespace shoal
