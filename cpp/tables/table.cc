#include "tables/table.h"

#include <algorithm>
#include <bit>
#include <cstring>
#include <numeric>
#include <stdexcept>

#include "base/bytes.h"

namespace shoal {
namespace {

// Fresh rows are freed in such steps as they are kept, so that the two never add up to much more.
constexpr size_t kFreedAtOnce = 16 * kMiB;
constexpr uint64_t kGoldenRatio = 0x9E3779B97F4A7C15;

// Both precisions get the same values, up to rounding.
template <typename T>
void fill(std::span<T> row, uint64_t stream, double spread) {
  for (T& value : row) {
    const auto bits = static_cast<int32_t>(scatter(stream += kGoldenRatio) >> 32U);
    value = static_cast<T>(bits * 0x1p-31 * spread);
  }
}

template <typename Visit>
void for_each_run(Table::Ids ids, Visit visit) {
  for (size_t start = 0; start < ids.size(); start += kLookedUpAtOnce) {
    visit(ids.subspan(start, std::min(kLookedUpAtOnce, ids.size() - start)));
  }
}

// An id that was absent at the look-up may have come earlier in the same run.
std::byte* found_or_new(Rows& rows, int64_t id, uint32_t number) {
  number = number == Rows::kAbsent ? rows.find(id) : number;
  return rows.row_at(number == Rows::kAbsent ? rows.append(id) : number);
}

}  // namespace

Table::Table(int descriptor, uint64_t kept_offset, uint64_t fresh_offset, const Form& form)
    : form_(form),
      kept_(descriptor, kept_offset, form.row_bytes()),
      fresh_(descriptor, fresh_offset, form.row_bytes()) {}

bool Table::lock(Clock::time_point deadline) {
  Rows::Header& header = fresh_.header();
  bool is_held = false;
  const auto take = [&] { return is_held = is_held || header.lock.exchange(1) == 0; };
  if (!take() && Clock::now() < deadline) {
    header.unlocked.wait(take, WaitPolicy::kYield, deadline);
  }
  try {
    if (is_held) {
      kept_.catch_up();
      fresh_.catch_up();
    }
  } catch (const std::exception&) {
    unlock();
    throw;
  }
  return is_held;
}

void Table::unlock() const {
  fresh_.header().lock.store(0);
  fresh_.header().unlocked.ring();
}

void Table::read(Ids ids, std::byte* rows) const {
  for_each_run(ids, [&](Ids run) {
    const Places places = locate(run);
    for (size_t at = 0; at < run.size(); ++at, rows += form_.row_bytes()) {
      if (places.fresh[at] != Rows::kAbsent) {
        std::memcpy(rows, fresh_.row_at(places.fresh[at]), form_.row_bytes());
      } else if (places.kept[at] != Rows::kAbsent) {
        std::memcpy(rows, kept_.row_at(places.kept[at]), form_.row_bytes());
      } else {
        seed(run[at], rows);
      }
    }
  });
}

void Table::write(Ids ids, const std::byte* rows) {
  for_each_run(ids, [&](Ids run) {
    const Rows::Numbers numbers = fresh_.find(run);
    for (size_t at = 0; at < run.size(); ++at, rows += form_.row_bytes()) {
      std::memcpy(found_or_new(fresh_, run[at], numbers[at]), rows, form_.row_bytes());
    }
  });
}

void Table::update(Ids ids, const std::byte* rows, const Rule& rule, Table* state) {
  const size_t state_bytes = state == nullptr ? 0 : state->form_.row_bytes();
  if (state_bytes != rule.slots() * form_.row_bytes()) {
    throw std::invalid_argument("the optimizer's state does not fit its rule");
  }
  if (form_.is_double) {
    update_as<double>(ids, rows, rule, state);
  } else {
    update_as<float>(ids, rows, rule, state);
  }
}

template <typename T>
void Table::update_as(Ids ids, const std::byte* rows, const Rule& rule, Table* state) {
  const Updater<T> updater(rule);
  for_each_run(ids, [&](Ids run) {
    const Places places = locate(run);
    const Places of_state = state == nullptr ? Places{} : state->locate(run);
    for (size_t at = 0; at < run.size(); ++at, rows += form_.row_bytes()) {
      bool is_new = false;
      T* weights = reinterpret_cast<T*>(writable(run, places, at, is_new));
      T* slots = nullptr;
      if (state != nullptr) {
        slots = reinterpret_cast<T*>(state->writable(run, of_state, at, is_new));
      }
      updater.apply({weights, form_.width}, reinterpret_cast<const T*>(rows), slots, is_new);
    }
  });
}

std::vector<int64_t> Table::ids(size_t start, size_t count) const {
  std::vector<int64_t> found;
  for (size_t at = start; at < kept_.size() + fresh_.size() && found.size() < count; ++at) {
    found.push_back(at < kept_.size() ? kept_.id_at(at) : fresh_.id_at(at - kept_.size()));
  }
  return found;
}

std::string Table::copy_kept(size_t start, size_t count, bool values) {
  kept_.catch_up();
  std::string data;
  for (size_t number = start; number < std::min(start + count, kept_.size()); ++number) {
    const auto* row = reinterpret_cast<const char*>(kept_.row_at(number));
    data.append(values ? row : row - sizeof(int64_t), values ? form_.row_bytes() : sizeof(int64_t));
  }
  return data;
}

void Table::keep_fresh_rows(double spare_share) {
  const auto spare_rows = [&] {
    return static_cast<size_t>(spare_share * static_cast<double>(kept_.size()));
  };
  const size_t step = ceil_div(kFreedAtOnce, form_.row_bytes());
  std::vector<int64_t> ids;
  for (size_t end = fresh_.size(); end > 0; end -= ids.size()) {
    ids.resize(std::min(step, end));
    size_t number = end - ids.size();
    std::ranges::generate(ids, [&, next = number]() mutable { return fresh_.id_at(next++); });
    for_each_run(ids, [&](Ids run) {
      const Rows::Numbers numbers = kept_.find(run);
      for (size_t at = 0; at < run.size(); ++at) {
        std::memcpy(found_or_new(kept_, run[at], numbers[at]), fresh_.row_at(number++),
                    form_.row_bytes());
      }
    });
    fresh_.give_back_from(std::max(end - ids.size(), spare_rows()));
  }
  fresh_.clear(spare_rows());
}

Table::Places Table::locate(Ids ids) const {
  Places places{.fresh = fresh_.find(ids), .kept = {}};
  std::array<int64_t, kLookedUpAtOnce> others{};
  size_t count = 0;
  for (size_t at = 0; at < ids.size(); ++at) {
    others[count] = ids[at];
    count += places.fresh[at] == Rows::kAbsent ? 1 : 0;
  }
  const Rows::Numbers kept = kept_.find(std::span(others).first(count));
  for (size_t at = 0, next = 0; at < ids.size(); ++at) {
    places.kept[at] = kept[next];
    next += places.fresh[at] == Rows::kAbsent ? 1 : 0;
  }
  return places;
}

std::byte* Table::writable(Ids ids, const Places& places, size_t at, bool& is_new) {
  const size_t before = fresh_.size();
  std::byte* row = found_or_new(fresh_, ids[at], places.fresh[at]);
  const bool is_first_write = fresh_.size() > before;
  is_new = is_first_write && places.kept[at] == Rows::kAbsent;
  if (is_new) {
    seed(ids[at], row);
  } else if (is_first_write) {
    std::memcpy(row, kept_.row_at(places.kept[at]), form_.row_bytes());
  }
  return row;
}

void Table::seed(int64_t id, std::byte* row) const {
  const uint64_t stream = scatter(scatter(form_.seed + kGoldenRatio) ^ static_cast<uint64_t>(id));
  if (form_.spread == 0) {
    std::memset(row, 0, form_.row_bytes());
  } else if (form_.is_double) {
    fill<double>({reinterpret_cast<double*>(row), form_.width}, stream, form_.spread);
  } else {
    fill<float>({reinterpret_cast<float*>(row), form_.width}, stream, form_.spread);
  }
}

Sorted sort_by_shard(Table::Ids ids, size_t shards, bool is_dense) {
  // The low bits choose a slot within the shard.
  const auto shard_of = [&](uint64_t id) { return (is_dense ? id : scatter(id) >> 32U) % shards; };
  Sorted sorted{
      .ids = {}, .places = std::vector<int64_t>(ids.size()), .counts = std::vector<size_t>(shards)};
  // Each slot has the place in the batch at which an id first came, plus one.
  std::vector<size_t> slots(std::bit_ceil((2 * ids.size()) + 1));
  std::vector<size_t> firsts(ids.size());
  for (size_t at = 0; at < ids.size(); ++at) {
    size_t slot = scatter(ids[at]) & (slots.size() - 1);
    while (slots[slot] != 0 && ids[slots[slot] - 1] != ids[at]) {
      slot = (slot + 1) & (slots.size() - 1);
    }
    if (slots[slot] == 0) {
      slots[slot] = at + 1;
      ++sorted.counts[shard_of(ids[at])];
    }
    firsts[at] = slots[slot] - 1;
  }
  std::vector<size_t> next(shards);
  std::exclusive_scan(sorted.counts.begin(), sorted.counts.end(), next.begin(), size_t{0});
  sorted.ids.resize(next.back() + sorted.counts.back());
  for (size_t at = 0; at < ids.size(); ++at) {
    if (firsts[at] == at) {
      const size_t place = next[shard_of(ids[at])]++;
      sorted.ids[place] = ids[at];
      sorted.places[at] = static_cast<int64_t>(place);
    } else {
      sorted.places[at] = sorted.places[firsts[at]];
    }
  }
  return sorted;
}

}  // namespace shoal
