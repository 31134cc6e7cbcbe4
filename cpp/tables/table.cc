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
    header.unlocked.wait(take, Patience::kYield, deadline);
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
  for (size_t at = 0; at < ids.size(); ++at, rows += form_.row_bytes()) {
    look_ahead(ids, at);
    if (const std::byte* row = find(ids[at])) {
      std::memcpy(rows, row, form_.row_bytes());
    } else {
      seed(ids[at], rows);
    }
  }
}

void Table::write(Ids ids, const std::byte* rows) {
  for (size_t at = 0; at < ids.size(); ++at, rows += form_.row_bytes()) {
    look_ahead(ids, at);
    std::byte* row = fresh_.find(ids[at]);
    std::memcpy(row == nullptr ? fresh_.append(ids[at]) : row, rows, form_.row_bytes());
  }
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
  for (size_t at = 0; at < ids.size(); ++at, rows += form_.row_bytes()) {
    bool is_new = false;
    look_ahead(ids, at);
    T* weights = reinterpret_cast<T*>(writable(ids[at], is_new));
    T* slots = nullptr;
    if (state != nullptr) {
      state->look_ahead(ids, at);
      slots = reinterpret_cast<T*>(state->writable(ids[at], is_new));
    }
    updater.apply({weights, form_.width}, reinterpret_cast<const T*>(rows), slots, is_new);
  }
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

void Table::keep_fresh_rows() {
  const size_t step = ceil_div(kFreedAtOnce, form_.row_bytes());
  while (fresh_.size() > 0) {
    const size_t first = fresh_.size() - std::min(step, fresh_.size());
    for (size_t number = first; number < fresh_.size(); ++number) {
      if (number + (2 * kLead) < fresh_.size()) {
        kept_.prefetch_slot(fresh_.id_at(number + (2 * kLead)));
        kept_.prefetch_row(fresh_.id_at(number + kLead));
      }
      const int64_t id = fresh_.id_at(number);
      std::byte* row = kept_.find(id);
      std::memcpy(row == nullptr ? kept_.append(id) : row, fresh_.row_at(number),
                  form_.row_bytes());
    }
    fresh_.truncate(first);
  }
}

const std::byte* Table::find(int64_t id) const {
  const std::byte* row = fresh_.find(id);
  return row == nullptr ? kept_.find(id) : row;
}

std::byte* Table::writable(int64_t id, bool& is_new) {
  std::byte* row = fresh_.find(id);
  const std::byte* kept = row == nullptr ? kept_.find(id) : nullptr;
  is_new = row == nullptr && kept == nullptr;
  if (is_new) {
    seed(id, row = fresh_.append(id));
  } else if (kept != nullptr) {
    std::memcpy(row = fresh_.append(id), kept, form_.row_bytes());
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

void Table::look_ahead(Ids ids, size_t at) const {
  for (const Rows* rows : {&fresh_, &kept_}) {
    if (at + (2 * kLead) < ids.size()) {
      rows->prefetch_slot(ids[at + (2 * kLead)]);
    }
    if (at + kLead < ids.size()) {
      rows->prefetch_row(ids[at + kLead]);
    }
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
