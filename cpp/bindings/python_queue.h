#pragma once

#include <pybind11/pybind11.h>

#include <cstdint>
#include <memory>
#include <optional>
#include <span>
#include <unordered_map>
#include <vector>

#include "bindings/tracing.h"
#include "p2p/messenger.h"
#include "queue/queue.h"
#include "transfers/widening.h"

namespace shoal {

// Allgather's result, which a plugin wraps as a tensor through the buffer protocol.
struct Gathered {
  Block block;
  size_t rows = 0;
  std::vector<size_t> rows_by_source{};
};

// The queue as plugins see it: tensors in, handles out, and Python objects kept alive meanwhile.
// Every method is called with the GIL, which guards the members, and releases it while waiting.
class PythonQueue {
 public:
  // The arguments that all collectives share.
  struct Call {
    pybind11::handle name;
    // The user's name for the dtype, or None if it is the tensor's own.
    pybind11::handle alias;
    // None, or a function that turns the output into the user's result. If it may have to wait, it
    // has a `ready` method that says whether it would.
    pybind11::handle finish;
    // Whether to return the result in place of a handle.
    bool blocking;
  };

  PythonQueue(int segment_descriptor, int local_rank, int doorbell, int p2p_doorbell)
      : queue_(std::make_shared<Segment>(segment_descriptor), local_rank, doorbell),
        local_rank_(local_rank),
        p2p_doorbell_(p2p_doorbell) {}
  ~PythonQueue() { stop(); }
  PythonQueue(const PythonQueue&) = delete;
  PythonQueue& operator=(const PythonQueue&) = delete;
  PythonQueue(PythonQueue&&) = delete;
  PythonQueue& operator=(PythonQueue&&) = delete;

  pybind11::object allreduce(pybind11::handle input, pybind11::handle output, int op,
                             double prescale, double postscale, const Call& call);
  pybind11::object broadcast(pybind11::handle input, pybind11::handle output, int root,
                             const Call& call);
  pybind11::object allgather(pybind11::handle input, const Call& call);
  void barrier();

  // Has a request matched and ordered, for an engine to carry out.
  struct Delegation {
    Kind kind;
    std::vector<int64_t> shape;
    size_t bytes;
    int op;
    double prescale;
    double postscale;
    int root;
    uint64_t ticket;
  };
  pybind11::object delegate(const Delegation& delegation, const Call& call);

  // Adds zeros to the request, or with a ticket leaves that to an engine. Returns a handle.
  pybind11::object fill(const MissingContribution& missing_contribution,
                        std::optional<uint64_t> ticket, pybind11::handle finish);
  [[nodiscard]] Queue& queue() { return queue_; }

  // From now on, requests of at least these sizes may be lent. After an abort, the caller must
  // close and recall them.
  Loans& lend_from(size_t deal_bytes, std::optional<size_t> other_bytes) {
    least_dealt_bytes_ = deal_bytes;
    least_lent_bytes_ = other_bytes.value_or(SIZE_MAX);
    return queue_.loans();
  }

  // A request that travels point to point.
  struct P2pCall {
    Kind kind;
    // Gives the dtype and shape on which sender and recipient must agree.
    pybind11::handle like;
    pybind11::handle rounds;
    std::string_view channel;
    // None, or this rank's Edges as a buffer, to check before anything is sent.
    pybind11::handle edges;
    int op;
    double prescale;
    double postscale;
    int root;
  };
  pybind11::object p2p(const P2pCall& p2p_call, const Call& call);

  std::vector<int> senders(std::string_view channel) { return messenger().senders(channel); }

  void count_step() const { ++segment().rank(local_rank_).steps; }

  [[nodiscard]] bool knows(int64_t handle) const { return pending_.contains(handle); }
  bool poll(int64_t handle);
  pybind11::object wait(int64_t handle);
  // Waits for at most so long, and leaves the handle to `wait`.
  bool finishes_within(int64_t handle, double seconds);
  // Puts all finished requests into the timeline's file, those that nobody has waited for too.
  void write_traces();
  void leave();

  [[nodiscard]] const Segment& segment() const { return queue_.segment(); }

 private:
  struct Operation {
    Request request;
    pybind11::object input_owner;
    pybind11::object output_owner;
    pybind11::object result;
    pybind11::object finish;
    std::optional<Widening> widening;
    std::vector<std::byte> zeros;
    bool gathers = false;
    // Only for a p2p operation. The spec is used up at the start.
    std::optional<Messenger::Spec> spec;
    std::vector<pybind11::object> owners;
    std::unique_ptr<Operation> edges;
    std::optional<Deal> deal;  // Only for such edges.
    std::optional<RequestTrace> trace;
  };
  using Operations = std::unordered_map<int64_t, std::unique_ptr<Operation>>;

  static std::unique_ptr<Operation> begin(Kind kind, const Call& call);
  static std::unique_ptr<Operation> describe(Kind kind, pybind11::handle input,
                                             pybind11::handle output, const Call& call);
  void offer_deal(const Operation& operation, std::span<const Round> rounds) const;
  static pybind11::object result_of(Operation& operation);
  pybind11::object start(std::unique_ptr<Operation> operation, bool blocking);
  pybind11::object run(std::unique_ptr<Operation> operation, bool tries_express);
  void run_to_its_end(std::unique_ptr<Operation>& operation, bool tries_express);
  void submit(Operation& operation);
  bool has_finished(const Operation& operation);
  bool wait_interruptibly(const Operation& operation,
                          Clock::time_point deadline = Clock::time_point::max());
  void abandon(std::unique_ptr<Operation> operation);
  Messenger& messenger();
  void stop();
  Operations::iterator find(int64_t handle);

  Queue queue_;
  const int local_rank_;
  const int p2p_doorbell_;
  std::optional<Messenger> messenger_;
  bool has_left_ = false;
  size_t least_dealt_bytes_ = SIZE_MAX;
  size_t least_lent_bytes_ = SIZE_MAX;
  Operations pending_;
  // Blocking calls that were interrupted too late to take back. Their memory is still in use.
  std::vector<std::unique_ptr<Operation>> abandoned_;
};

}  // namespace shoal
