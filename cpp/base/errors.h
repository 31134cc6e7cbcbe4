#pragma once

#include <cstddef>
#include <stdexcept>
#include <string>

namespace shoal {

// A caller's own mistake is std::invalid_argument, and leaves the queue as it was.

// The generation was aborted. Nothing more can be submitted to it.
class PeerLost : public std::runtime_error {
 public:
  using std::runtime_error::runtime_error;
};

// The ranks described one request differently. All of them get this, and the queue stays usable.
class Mismatch : public std::runtime_error {
 public:
  using std::runtime_error::runtime_error;
};

// Too many requests are in flight. Finish some and submit again.
class QueueFull : public std::runtime_error {
 public:
  using std::runtime_error::runtime_error;

  static QueueFull of_rank(size_t in_flight) {
    return QueueFull{"this rank has " + std::to_string(in_flight) +
                     " requests in flight, which is the limit; synchronize some first"};
  }
};

}  // namespace shoal
