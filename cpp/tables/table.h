#pragma once

#include <cstddef>
#include <cstdint>
#include <span>
#include <string>
#include <vector>

#include "tables/rows.h"
#include "tables/rules.h"

namespace shoal {

// One node's share of a parameter table, in two allocations. The *kept* rows are those of the last
// commit, and never change until the next. A row is copied among the *fresh* ones when it is first
// written. So a commit sends only those, and a rollback drops them, however torn a dead writer left
// them.
//
// A row that is in neither has the values that the seed gives it. Hold the lock for all but `lock`.
class Table {
 public:
  struct Form {
    bool is_double = false;
    size_t width = 1;
    uint64_t seed = 0;
    // New values are uniform within this of zero.
    double spread = 0;

    [[nodiscard]] size_t row_bytes() const {
      return width * (is_double ? sizeof(double) : sizeof(float));
    }
  };
  using Ids = std::span<const int64_t>;

  Table(int descriptor, uint64_t kept_offset, uint64_t fresh_offset, const Form& form);

  // False once the deadline has passed. A dead holder's lock stays taken.
  [[nodiscard]] bool lock(Clock::time_point deadline);
  void unlock() const;

  void read(Ids ids, std::byte* rows) const;
  void write(Ids ids, const std::byte* rows);
  // `state` is a table of zeros with the rule's slots for each column, or null if it has none.
  void update(Ids ids, const std::byte* rows, const Rule& rule, Table* state);

  // Of the kept rows and then the fresh, `count` from `start` on. An id may be among both.
  [[nodiscard]] std::vector<int64_t> ids(size_t start, size_t count) const;
  // The ids or the values of some kept rows. It needs no lock, but a view that no thread shares.
  [[nodiscard]] std::string copy_kept(size_t start, size_t count, bool values);
  [[nodiscard]] size_t kept_count() const { return kept_.size(); }
  [[nodiscard]] size_t fresh_count() const { return fresh_.size(); }
  [[nodiscard]] bool holds(int64_t id) const {
    return fresh_.find(id) != Rows::kAbsent || kept_.find(id) != Rows::kAbsent;
  }
  [[nodiscard]] const Form& form() const { return form_; }

  // The next fresh rows inherit the memory, up to this share of the kept ones'.
  void keep_fresh_rows(double spare_share);
  void drop_fresh_rows() { fresh_.clear(0); }

 private:
  // Where some ids' rows are. Only those that are not fresh are looked for among the kept.
  struct Places {
    Rows::Numbers fresh;
    Rows::Numbers kept;
  };

  [[nodiscard]] Places locate(Ids ids) const;
  std::byte* writable(Ids ids, const Places& places, size_t at, bool& is_new);
  void seed(int64_t id, std::byte* row) const;
  template <typename T>
  void update_as(Ids ids, const std::byte* rows, const Rule& rule, Table* state);

  Form form_;
  Rows kept_;
  Rows fresh_;
};

// The distinct ids of a batch, ordered by the shard that holds them.
struct Sorted {
  std::vector<int64_t> ids;
  // For each id of the batch, its place among those.
  std::vector<int64_t> places;
  std::vector<size_t> counts;
};

// A dense table's ids are consecutive, and are dealt out in turn.
Sorted sort_by_shard(Table::Ids ids, size_t shards, bool is_dense);

}  // namespace shoal
