#pragma once

#include <array>
#include <cstdint>
#include <stdexcept>
#include <string_view>
#include <utility>
#include <vector>

#include "gateway/gateway.h"

namespace shoal {

// Hands small results to the ranks, who empty one tray while this fills the other. The trays lie at
// the end of the exchange.
class Inbox {
 public:
  static constexpr size_t kTrayBytes = kMiB;
  static constexpr size_t kBytes = 2 * kTrayBytes;

  explicit Inbox(const Gateway& gateway) : gateway_(gateway) {}

  // The request must live until `flush`. Both throw PeerLost after an abort.
  void add(const Matched& request, Route route, std::string_view data, uint64_t rows) {
    if (data.size() > kTrayBytes) {
      throw std::invalid_argument("another node has sent a result that is too large");
    }
    if (route != route_ || used_ + data.size() > kTrayBytes) {
      flush();
      route_ = route;
    }
    if (used_ + data.size() > kTrayBytes) {
      tray_ = 1 - tray_;
      used_ = 0;
      gateway_.wait_until_run(read_at_.at(tray_));
    }
    const Segment& segment = gateway_.segment();
    const size_t start = segment.geometry().exchange_bytes - kBytes + (tray_ * kTrayBytes) + used_;
    data.copy(reinterpret_cast<char*>(segment.exchange() + start), data.size());
    used_ += round_up(data.size(), kCacheLine);
    plan_.emplace_back(&request, Window{0, data.size(), start, data.size(), rows, true, 0});
  }

  void flush() {
    if (!plan_.empty()) {
      read_at_.at(tray_) = gateway_.append(route_, std::exchange(plan_, {}));
    }
  }

 private:
  const Gateway& gateway_;
  Route route_ = Route::kDeliver;
  std::vector<Gateway::Instruction> plan_;
  size_t tray_ = 0;
  size_t used_ = 0;
  // The log position at which each tray has been read.
  std::array<uint64_t, 2> read_at_{};
};

}  // namespace shoal
