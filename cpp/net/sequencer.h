#pragma once

#include <cstdint>
#include <list>
#include <optional>
#include <span>
#include <string>
#include <string_view>
#include <unordered_map>
#include <unordered_set>
#include <vector>

#include "net/claim.h"
#include "net/records.h"
#include "net/tree.h"

namespace shoal {

// A fused plan for the daemons' engine. Without an op it concatenates the nodes' data.
struct Shipment {
  struct Item {
    Digest key;
    std::vector<uint64_t> sizes;
    uint64_t rows = 0;
  };
  DType dtype = DType::kUInt8;
  std::optional<ReduceOp> op;
  // If there are any, it has one item.
  Openers openers = 0;
  std::vector<Item> items;
};

// Matches requests across nodes, and gives them one order. It has no socket, clock or thread.
//
// A request goes up the tree once a node and all its children have it, with their small data
// reduced on the way. The root decides, and every node gets the same decisions in the same order.
// Engines match operations by order alone, so nothing reaches one before that. A node handles at
// most five messages each way for a request, or for any number that wait together.
//
// A node whose ranks have all called `join` has to learn what the others wait for. While there is
// one, each node *shows* the root any request that it holds back, ahead of the request itself. So
// the news never arrives after the decision, when it would be taken for the name's next use.
class Sequencer {
 public:
  struct Result {
    Digest key;
    // Or why the request is refused.
    std::string_view data;
    uint64_t rows = 0;
    bool is_refused = false;
  };

  class Listener {
   public:
    Listener() = default;
    virtual ~Listener() = default;
    Listener(const Listener&) = delete;
    Listener& operator=(const Listener&) = delete;
    Listener(Listener&&) = delete;
    Listener& operator=(Listener&&) = delete;

    // Each must arrive once, and in order.
    virtual void send(std::span<const int> nodes, std::string message) = 0;
    virtual void deliver(std::span<const Result> results) = 0;
    // These two are for the workers' own engines.
    virtual void delegate(std::span<const Digest> keys) = 0;
    virtual void lend(const Digest& key, Openers openers) = 0;
    virtual void ship(Shipment shipment) = 0;
    // This node has joined, and others wait for it in that request.
    virtual void invite(const Digest& key, const Submission& submission) = 0;
    // From that node to the root, or with -1 from the root to all.
    virtual void hear(int node, std::string_view note) = 0;
  };

  struct Options {
    int node = 0;
    int nodes = 1;
    size_t fusion_bytes = 0;
    // The names of the two allreduces with which `join` begins and ends.
    std::string join_begins;
    std::string join_ends;
  };

  Sequencer(Options options, Listener& listener);

  [[nodiscard]] const TreePlace& place() const { return place_; }
  [[nodiscard]] bool is_root() const { return place_.parent < 0; }

  void announce(Claim claim);
  // From the parent or a child.
  void receive(int node, std::string_view message);
  // Notes are the daemons' own messages, which keep their place among the rest.
  void tell_root(std::string_view note) { pass_note_up(options_.node, note); }
  void tell_all(std::string_view note);
  // Large requests wait on the root while the engine is busy, which is what lets them fuse. This
  // decides on the oldest, with the others of its dtype and op. False if there is none.
  bool ship_next();
  // Sends what the calls above have left.
  void flush();

 private:
  enum class Type : uint8_t {
    kClaim,
    kShown,
    kJoined,
    kNote,
    kResult,
    kDelegation,
    kLoan,
    kShipment,
  };
  struct Pending {
    // This node's, and then its children's.
    std::vector<std::optional<Claim>> parts;
    size_t arrived = 0;
  };
  template <typename Value>
  using ByKey = std::unordered_map<Digest, Value, Digest::Hash>;

  void add(size_t index, Claim claim);
  void decide(Claim claim);
  void close_delegation();
  void show(const Digest& key, const Submission& submission);
  void pass_note_up(int32_t node, std::string_view note);
  void receive_from_child(size_t index, std::string_view message);
  void obey(std::string_view message);
  void obey_other(Type type, RecordReader& reader);
  void note_decision(const Digest& key);
  void report_joining();
  void begin_joining();
  RecordWriter& record(Type type);

  const Options options_;
  const TreePlace place_;
  Listener& listener_;
  ByKey<Pending> pending_;
  // For the parent, or on the root for all.
  std::vector<RecordWriter> outgoing_;

  // Only the root has these.
  std::list<Claim> large_;
  std::vector<Digest> delegation_;
  size_t delegation_bytes_ = 0;
  std::unordered_set<Digest, Digest::Hash> shown_;

  bool is_any_joined_ = false;
  bool has_joined_ = false;
  Digest join_end_;
  ByKey<Submission> awaited_;
};

}  // namespace shoal
