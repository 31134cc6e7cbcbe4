#pragma once

#include <cstdint>
#include <deque>
#include <list>
#include <memory>
#include <optional>
#include <string>
#include <unordered_map>

#include "post/counter.h"
#include "request/request.h"

namespace shoal {

class Errand;

// One message as its recipient sees it. Either its opener or its reader may come first.
struct Incoming {
  Errand* reader = nullptr;
  bool is_open = false;
  // Whether no further parcel will come.
  bool is_closed = false;
  uint64_t total_bytes = 0;
  uint64_t rows = 0;
  uint64_t arrived_bytes = 0;
  double weight = 1;
  std::optional<Signature> signature;
  std::optional<std::string> spoiled_by;
  // Those with data that has not been read.
  std::deque<Parcel*> parcels;
};

// Pairs the messages that arrive with those that a rank expects.
class Sorter {
 public:
  explicit Sorter(Counter& counter) : counter_(counter) {}

  // The next message from `source` with this key.
  std::shared_ptr<Incoming> expect(const Digest& key, int source, Errand& reader);

  // Returns the errand that waits for the parcel, if there is one.
  Errand* sort(const Address& address);

  // Whether such a message has arrived that nobody expects yet.
  [[nodiscard]] bool holds(Digest key, int source) const;

 private:
  std::shared_ptr<Incoming> pair_up(Digest key, int source, bool is_opener);

  Counter& counter_;
  // By key and source. A list holds only messages that lack a reader, or only ones that lack an
  // opener.
  std::unordered_map<Digest, std::list<std::shared_ptr<Incoming>>, Digest::Hash> unpaired_;
  // By source and serial.
  std::unordered_map<Digest, std::shared_ptr<Incoming>, Digest::Hash> under_way_;
};

}  // namespace shoal
