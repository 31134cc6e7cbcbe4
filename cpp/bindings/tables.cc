#include <pybind11/stl.h>

#include <algorithm>
#include <chrono>
#include <memory>
#include <optional>
#include <span>
#include <stdexcept>
#include <tuple>
#include <utility>
#include <vector>

#include "bindings/parts.h"
#include "bindings/tensor_view.h"
#include "tables/table.h"

namespace py = pybind11;

namespace shoal {
namespace {

using RuleRow = std::tuple<uint8_t, double, double, double, double, double, double, bool, bool>;

// A pushed value whose every four bytes are these is a gap, for which there is no gradient. It is a
// NaN that no arithmetic makes.
constexpr uint32_t kGap = 0x7FFDA5A5;

struct Busy : std::runtime_error {
  Busy() : std::runtime_error("another process holds the table") {}
};

// Without the GIL, so that no holder of the lock ever waits for that.
class Held {
 public:
  Held(Table& table, double seconds) : table_(table) {
    const std::chrono::duration<double> timeout(seconds);
    if (!table.lock(Clock::now() + std::chrono::duration_cast<Clock::duration>(timeout))) {
      throw Busy();
    }
  }
  ~Held() { table_.unlock(); }
  Held(const Held&) = delete;
  Held& operator=(const Held&) = delete;
  Held(Held&&) = delete;
  Held& operator=(Held&&) = delete;

 private:
  Table& table_;
};

template <typename Work>
auto locked(Table& table, double seconds, Work work) {
  const py::gil_scoped_release released;
  const Held held(table, seconds);
  return work();
}

Table::Ids ids_in(const TensorView& view) {
  if (view.dtype != DType::kInt64) {
    throw std::invalid_argument("ids must be int64");
  }
  return {reinterpret_cast<const int64_t*>(view.data), view.bytes / sizeof(int64_t)};
}

// The ids, and a row for each.
struct Batch {
  Batch(const Table& table, py::handle given_ids, py::handle given_rows, bool writable)
      : id_view(view_tensor(given_ids, false)),
        rows(view_tensor(given_rows, writable)),
        ids(ids_in(id_view)) {
    if (rows.bytes != ids.size() * table.form().row_bytes()) {
      throw std::invalid_argument("the rows do not fit the table and the ids");
    }
  }
  TensorView id_view;
  TensorView rows;
  Table::Ids ids;
};

py::bytearray bytes_of(const std::vector<int64_t>& values) {
  return {reinterpret_cast<const char*>(values.data()), values.size() * sizeof(int64_t)};
}

template <typename Word>
std::vector<Word> words_of(const Table& table, Table::Ids ids) {
  std::vector<Word> words(ids.size() * table.form().width);
  table.read(ids, reinterpret_cast<std::byte*>(words.data()));
  return words;
}

// Leaves the weight and the state of each gap as they were.
template <typename Word>
void update_around_gaps(Table& table, const Batch& batch, const Rule& rule, Table* state) {
  constexpr auto gap = static_cast<Word>(uint64_t{kGap} << 32U | kGap);
  const size_t width = table.form().width;
  const std::span pushed(reinterpret_cast<const Word*>(batch.rows.data), batch.ids.size() * width);
  std::vector<std::pair<Table*, std::vector<Word>>> earlier;
  if (std::ranges::count(pushed, gap) > 0) {
    for (Table* each : {&table, state}) {
      if (each != nullptr) {
        earlier.emplace_back(each, words_of<Word>(*each, batch.ids));
      }
    }
  }
  table.update(batch.ids, batch.rows.data, rule, state);
  for (const auto& [each, before] : earlier) {
    std::vector<Word> after = words_of<Word>(*each, batch.ids);
    for (size_t start = 0; start < after.size(); start += width) {
      const auto row = pushed.subspan(start / each->form().width * width, width);
      for (size_t column = 0; column < width; ++column) {
        after[start + column] = (row[column] == gap ? before : after)[start + column];
      }
    }
    each->write(batch.ids, reinterpret_cast<const std::byte*>(after.data()));
  }
}

void update(Table& table, py::handle ids, py::handle rows, const RuleRow& row, Table* state,
            double seconds) {
  const Batch batch(table, ids, rows, false);
  const auto [kind, rate, step, decay, first, second, epsilon, is_variant, maximizes] = row;
  const Rule rule{static_cast<Rule::Kind>(kind),
                  rate,
                  step,
                  decay,
                  first,
                  second,
                  epsilon,
                  is_variant,
                  maximizes};
  locked(table, seconds, [&] {
    std::optional<Held> also;
    if (state != nullptr) {
      also.emplace(*state, seconds);
    }
    if (table.form().is_double) {
      update_around_gaps<uint64_t>(table, batch, rule, state);
    } else {
      update_around_gaps<uint32_t>(table, batch, rule, state);
    }
  });
}

}  // namespace

void bind_tables(py::module_& module) {
  py::register_local_exception<Busy>(module, "TableBusy");
  module.attr("TABLE_ALLOCATION_BYTES") = Rows::kAllocationBytes;
  module.attr("TABLE_GAP") = kGap;
  module.def("sort_by_shard", [](py::handle ids, size_t shards, bool is_dense) {
    const Sorted sorted = sort_by_shard(ids_in(view_tensor(ids, false)), shards, is_dense);
    return py::make_tuple(bytes_of(sorted.ids), bytes_of(sorted.places), sorted.counts);
  });

  // Unmapping takes time that grows with the table.
  py::class_<Table>(module, "Table", py::release_gil_before_calling_cpp_dtor())
      .def(py::init([](int descriptor, uint64_t kept, uint64_t fresh, bool is_double, size_t width,
                       uint64_t seed, double spread) {
        return std::make_unique<Table>(descriptor, kept, fresh,
                                       Table::Form{is_double, width, seed, spread});
      }))
      .def("read",
           [](Table& table, py::handle ids, py::handle rows, double seconds) {
             const Batch batch(table, ids, rows, true);
             locked(table, seconds, [&] { table.read(batch.ids, batch.rows.data); });
           })
      .def("write",
           [](Table& table, py::handle ids, py::handle rows, double seconds) {
             const Batch batch(table, ids, rows, false);
             locked(table, seconds, [&] { table.write(batch.ids, batch.rows.data); });
           })
      .def("update", update)
      .def("ids",
           [](Table& table, size_t start, size_t count, double seconds) {
             return bytes_of(locked(table, seconds, [&] { return table.ids(start, count); }));
           })
      .def("lacking",
           [](Table& table, py::handle ids) {
             const TensorView view = view_tensor(ids, false);
             std::vector<int64_t> lacking(ids_in(view).begin(), ids_in(view).end());
             locked(table, 0,
                    [&] { std::erase_if(lacking, [&](int64_t id) { return table.holds(id); }); });
             return bytes_of(lacking);
           })
      .def("kept", [](Table& table, size_t start, size_t count,
                      bool values) { return py::bytes(table.copy_kept(start, count, values)); })
      .def_property_readonly("kept_count", &Table::kept_count)
      .def_property_readonly("fresh_count", &Table::fresh_count)
      .def("keep_fresh_rows",
           [](Table& table, double spare_share, double seconds) {
             locked(table, seconds, [&] { table.keep_fresh_rows(spare_share); });
           })
      .def("drop_fresh_rows",
           [](Table& table) { locked(table, 0, [&] { table.drop_fresh_rows(); }); });
}

}  // namespace shoal
