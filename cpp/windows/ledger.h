#pragma once

#include <atomic>
#include <cstddef>
#include <cstdint>
#include <span>
#include <stdexcept>

#include "base/bell.h"
#include "base/bytes.h"
#include "segment/segment.h"

namespace shoal {

// Everything of one rank's window but its tensors: an account for each rank of the job. This is a
// view of shared memory, in which all zeros is the state at the start.
class Ledger {
 public:
  enum Lock : uint8_t {
    kMutex,    // The one that users take.
    kReading,  // Keeps a guarded get and a guarded update apart.
    kLocks,
  };

  struct alignas(kCacheLine) Account {
    // Each is its holder's rank plus one.
    std::array<std::atomic<int32_t>, kLocks> holders;
    Bell unlocked;
    std::atomic<int64_t> version;
    std::atomic<double> p;
  };

  static constexpr size_t bytes_for(size_t ranks) { return ranks * sizeof(Account); }

  Ledger(std::byte* memory, size_t ranks) : accounts_(reinterpret_cast<Account*>(memory), ranks) {}

  [[nodiscard]] Account& operator[](size_t peer) const {
    if (peer >= accounts_.size()) {
      throw std::invalid_argument("a window has no account for rank " + std::to_string(peer));
    }
    return accounts_[peer];
  }

  // A lock whose holder has left the job counts as free.
  [[nodiscard]] bool try_lock(size_t peer, Lock lock, int rank, const Segment& segment) const {
    std::atomic<int32_t>& word = (*this)[peer].holders.at(lock);
    int32_t holder = word.load();
    return (holder == 0 || segment.has_left(holder - 1)) &&
           word.compare_exchange_strong(holder, rank + 1);
  }

  // Returns false once the deadline has passed, or a signal has arrived.
  [[nodiscard]] bool lock(size_t peer, Lock lock, int rank, const Segment& segment,
                          Clock::time_point deadline) const {
    bool is_held = false;
    const auto take = [&] { return is_held = is_held || try_lock(peer, lock, rank, segment); };
    const WaitPolicy policy = segment.geometry().crowded ? WaitPolicy::kYield : WaitPolicy::kSpin;
    (*this)[peer].unlocked.wait(take, policy, deadline);
    return is_held;
  }

  void unlock(size_t peer, Lock lock) const {
    Account& account = (*this)[peer];
    account.holders.at(lock).store(0);
    account.unlocked.ring();
  }

 private:
  std::span<Account> accounts_;
};

}  // namespace shoal
