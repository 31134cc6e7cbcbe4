#include "tables/table.h"

#include <doctest/doctest.h>
#include <unistd.h>

#include <map>
#include <thread>
#include <vector>

#include "base/mapping.h"

namespace shoal {
namespace {

constexpr Table::Form kForm{.is_double = true, .width = 1, .seed = 0, .spread = 0};

struct Memory {
  Memory() { REQUIRE(ftruncate(descriptor, 2 * Rows::kAllocationBytes) == 0); }
  [[nodiscard]] Table table() const { return {descriptor, 0, Rows::kAllocationBytes, kForm}; }
  int descriptor = create_memory_file("table-test");
};

void add_one(Table& table, int64_t id) {
  const double one = 1;
  while (!table.lock(kNever)) {
  }
  table.update({&id, 1}, reinterpret_cast<const std::byte*>(&one), {}, nullptr);
  table.unlock();
}

double value_of(Table& table, int64_t id) {
  double value = -1;
  REQUIRE(table.lock(kNever));
  table.read({&id, 1}, reinterpret_cast<std::byte*>(&value));
  table.unlock();
  return value;
}

TEST_CASE("two views of a table follow a map through commits and rollbacks") {
  const Memory memory;
  Table writer = memory.table();
  Table reader = memory.table();
  std::map<int64_t, double> live;
  std::map<int64_t, double> kept;
  uint64_t draws = 0;
  for (int round = 0; round < 8; ++round) {
    for (int push = 0; push < 3000; ++push) {
      const auto id = static_cast<int64_t>((scatter(++draws) % 9000) << 50U);
      add_one(writer, id);
      ++live[id];
    }
    REQUIRE(reader.lock(kNever));
    if (round % 3 == 1) {
      reader.drop_fresh_rows();
      live = kept;
    } else {
      reader.keep_fresh_rows(round % 2 == 0 ? 0.25 : 0);
      kept = live;
    }
    CHECK(reader.ids(0, live.size() + 1).size() == live.size());
    reader.unlock();
    for (const auto& [id, value] : live) {
      REQUIRE(value_of(writer, id) == value);
    }
  }
  close(memory.descriptor);
}

TEST_CASE("a batch may be of any length, and name a row twice") {
  const Memory memory;
  Table table = memory.table();
  std::map<int64_t, double> expected;
  uint64_t draws = 0;
  for (const size_t length : {0, 1, 63, 64, 65, 700, 3, 5000, 128}) {
    std::vector<int64_t> ids(length);
    for (int64_t& id : ids) {
      ++expected[id = static_cast<int64_t>(scatter(++draws) % 900)];
    }
    std::vector<double> rows(length, 1);
    table.update(ids, reinterpret_cast<const std::byte*>(rows.data()), {}, nullptr);
    table.read(ids, reinterpret_cast<std::byte*>(rows.data()));
    for (size_t at = 0; at < length; ++at) {
      REQUIRE(rows[at] == expected[ids[at]]);
    }
    if (length % 2 == 0) {
      table.keep_fresh_rows(0.5);
    }
  }
  close(memory.descriptor);
}

TEST_CASE("the lock loses no update") {
  const Memory memory;
  Table table = memory.table();
  {
    const auto work = [&] {
      for (int64_t push = 0; push < 4000; ++push) {
        add_one(table, push % 2000);
      }
    };
    const std::jthread other(work);
    work();
  }
  for (int64_t id = 0; id < 2000; ++id) {
    REQUIRE(value_of(table, id) == 4);
  }
  close(memory.descriptor);
}

}  // namespace
}  // namespace shoal
