#pragma once

#include <cstdint>
#include <deque>
#include <list>
#include <memory>
#include <optional>
#include <string>
#include <unordered_map>

#include "p2p/endpoint.h"
#include "request/request.h"

namespace shoal {

class P2pOperation;

// One message as its recipient sees it. Either its opener or its reader may come first.
struct Incoming {
  P2pOperation* reader = nullptr;
  bool is_open = false;
  // Whether no further chunk will come.
  bool is_closed = false;
  uint64_t total_bytes = 0;
  uint64_t rows = 0;
  uint64_t arrived_bytes = 0;
  double weight = 1;
  std::optional<Signature> signature;
  std::optional<std::string> error;
  // Those with data that has not been read.
  std::deque<Chunk*> chunks;
};

// Pairs the messages that arrive with those that a rank expects.
class MessageMatcher {
 public:
  explicit MessageMatcher(Endpoint& endpoint) : endpoint_(endpoint) {}

  // The next message from `source` with this key.
  std::shared_ptr<Incoming> expect(const Digest& key, int source, P2pOperation& reader);

  // Returns the operation that waits for the chunk, if there is one.
  P2pOperation* match(const InboxEntry& inbox_entry);

  // Whether such a message has arrived that nobody expects yet.
  [[nodiscard]] bool holds(Digest key, int source) const;

 private:
  std::shared_ptr<Incoming> pair_up(Digest key, int source, bool is_opener);

  Endpoint& endpoint_;
  // By key and source. A list holds only messages that lack a reader, or only ones that lack an
  // opener.
  std::unordered_map<Digest, std::list<std::shared_ptr<Incoming>>, Digest::Hash> unpaired_;
  // By source and serial.
  std::unordered_map<Digest, std::shared_ptr<Incoming>, Digest::Hash> under_way_;
};

}  // namespace shoal
