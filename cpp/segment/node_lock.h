#pragma once

#include <sched.h>

#include <chrono>
#include <cstdint>
#include <thread>

#include "segment/segment.h"

namespace shoal {

// Holds the segment's one lock, for well under a microsecond at a time. If the holder dies the lock
// stays taken; the daemon then aborts the generation, which makes everyone else give up.
class NodeLock {
 public:
  static constexpr int kDaemon = kMaxLocalRanks;

  NodeLock(const Segment& segment, int local_rank, Clock::time_point deadline = kNever)
      : word_(segment.header().lock) {
    const auto mine = static_cast<uint32_t>(local_rank) + 1;
    for (int attempt = 0;; ++attempt) {
      uint32_t free = 0;
      if ((attempt == 0 || word_.load(std::memory_order_relaxed) == 0) &&
          word_.compare_exchange_strong(free, mine, std::memory_order_acquire)) {
        held_ = true;
        return;
      }
      if (attempt < kSpins) {
        cpu_relax();
      } else if (segment.aborted() || Clock::now() >= deadline) {
        return;
      } else if (attempt < kSpins + kYields) {
        sched_yield();
      } else {
        attempt = kSpins + kYields;
        std::this_thread::sleep_for(std::chrono::milliseconds(1));
      }
    }
  }
  ~NodeLock() {
    if (held_) {
      word_.store(0, std::memory_order_release);
    }
  }
  NodeLock(const NodeLock&) = delete;
  NodeLock& operator=(const NodeLock&) = delete;
  NodeLock(NodeLock&&) = delete;
  NodeLock& operator=(NodeLock&&) = delete;

  // False if the generation aborted or the deadline passed first.
  [[nodiscard]] bool held() const { return held_; }

 private:
  static constexpr int kSpins = 200;
  static constexpr int kYields = 200;

  std::atomic<uint32_t>& word_;
  bool held_ = false;
};

}  // namespace shoal
