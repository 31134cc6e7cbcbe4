#pragma once

#include <algorithm>
#include <array>
#include <atomic>
#include <cstdint>
#include <optional>
#include <span>
#include <string>
#include <string_view>
#include <vector>

#include "base/bytes.h"

namespace shoal {

// A rank's word to the daemon about a wait that the queue does not know of. Nobody ever waits for
// it: if it is being read or written, a writer or reader does without.
class WaitNotice {
 public:
  enum Topic : uint8_t { kP2p, kMutex, kTopics };

  struct Content {
    uint64_t identity = 0;
    std::string what;
    std::vector<int> ranks;
  };

  // `identity` is not zero, and lasts as long as the wait.
  void publish(uint64_t identity, std::string_view what, std::span<const int> ranks) {
    if (!is_busy_.exchange(true)) {
      what_.assign(what);
      count_ = std::min(ranks.size(), ranks_.size());
      std::copy_n(ranks.begin(), count_, ranks_.begin());
      identity_.store(identity);
      is_busy_.store(false);
    }
  }

  void clear() { identity_.store(0); }

  std::optional<Content> read() {
    if (identity_.load() == 0 || is_busy_.exchange(true)) {
      return std::nullopt;
    }
    Content content{.identity = identity_.load(),
                    .what = std::string(what_.view()),
                    .ranks = {ranks_.begin(), ranks_.begin() + count_}};
    is_busy_.store(false);
    return content;
  }

 private:
  std::atomic<bool> is_busy_{false};
  std::atomic<uint64_t> identity_{0};
  FixedText<190> what_{};
  size_t count_ = 0;
  std::array<int, 16> ranks_{};
};

}  // namespace shoal
