#pragma once

#include <sched.h>

#include <atomic>
#include <chrono>
#include <cstdint>

namespace shoal {

using Clock = std::chrono::steady_clock;
constexpr Clock::time_point kNever = Clock::time_point::max();

inline void cpu_relax() {
#ifdef __x86_64__
  __builtin_ia32_pause();
#elif defined(__aarch64__)
  asm volatile("yield");
#endif
}

// How a thread passes the time before it sleeps.
enum class WaitPolicy : uint8_t {
  kNone,
  kSpin,   // Every rank has a core, so a peer is probably a microsecond away.
  kYield,  // Ranks outnumber cores, so the peer probably needs this one.
};

// Lets threads of any process sleep until a condition on shared memory holds. Whoever makes the
// condition true must do so with a sequentially consistent write, and then ring. Ringing costs one
// load while nobody sleeps. A process that dies in either role leaves the bell working.
class Bell {
 public:
  void ring() {
    uint32_t seen = word_.load();
    // Adding one clears the sleeper bit. If the exchange fails, another ringer got there first.
    if ((seen & kSleepers) != 0 && word_.compare_exchange_strong(seen, seen + 1)) {
      wake_all();
    }
  }

  // Returns false if the deadline passed or a signal arrived before `ready()` held.
  template <typename Ready>
  bool wait(const Ready& ready, WaitPolicy policy, Clock::time_point deadline) {
    if (linger(ready, policy)) {
      return true;
    }
    while (true) {
      const uint32_t seen = word_.fetch_or(kSleepers) | kSleepers;
      if (ready()) {
        return true;
      }
      if (!sleep(seen, deadline)) {
        return false;
      }
      if (ready()) {
        return true;
      }
    }
  }

 private:
  static constexpr uint32_t kSleepers = 1;
  // About two futex round trips. Longer burns a core that computation could use; shorter makes
  // ranks that are slightly out of step fall asleep in turn.
  static constexpr std::chrono::microseconds kSpinTime{100};
  static constexpr int kPollsPerClockRead = 32;
  // A yield to a runnable peer is cheaper than a sleep and a wake-up, but a yield to a thread that
  // computes gives away a whole time slice.
  static constexpr int kYields = 4;

  template <typename Ready>
  static bool linger(const Ready& ready, WaitPolicy policy) {
    if (policy == WaitPolicy::kSpin) {
      const auto until = Clock::now() + kSpinTime;
      while (!poll_briefly(ready)) {
        if (Clock::now() >= until) {
          return false;
        }
      }
      return true;
    }
    for (int turn = 0; policy == WaitPolicy::kYield && turn < kYields && !ready(); ++turn) {
      sched_yield();
    }
    return ready();
  }

  template <typename Ready>
  static bool poll_briefly(const Ready& ready) {
    for (int poll = 0; poll < kPollsPerClockRead; ++poll) {
      if (ready()) {
        return true;
      }
      cpu_relax();
    }
    return false;
  }

  void wake_all();
  bool sleep(uint32_t seen, Clock::time_point deadline);

  std::atomic<uint32_t> word_{0};
};

}  // namespace shoal
