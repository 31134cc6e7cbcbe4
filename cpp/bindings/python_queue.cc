#include "bindings/python_queue.h"

#include <algorithm>
#include <chrono>
#include <stdexcept>
#include <string>
#include <string_view>
#include <utility>

#include "base/errors.h"
#include "bindings/rounds.h"
#include "bindings/tensor_view.h"

namespace py = pybind11;

namespace shoal {
namespace {

// A signal that lands on another thread does not end this one's sleep, so it also looks this often.
constexpr std::chrono::milliseconds kSignalCheckInterval{100};

// One spell of waiting without the GIL, which counts towards the rank's total.
class TimedWait {
 public:
  explicit TimedWait(RankState& state) : state_(state) {}
  ~TimedWait() {
    state_.waited_ns.fetch_add(std::chrono::nanoseconds(Clock::now() - start_).count(),
                               std::memory_order_relaxed);
  }
  TimedWait(const TimedWait&) = delete;
  TimedWait& operator=(const TimedWait&) = delete;
  TimedWait(TimedWait&&) = delete;
  TimedWait& operator=(TimedWait&&) = delete;

  [[nodiscard]] Clock::time_point next_signal_check() const {
    return start_ + kSignalCheckInterval;
  }

 private:
  py::gil_scoped_release released_;
  RankState& state_;
  Clock::time_point start_ = Clock::now();
};

std::string_view text_of(py::handle text) {
  if (PyUnicode_Check(text.ptr()) == 0) {
    throw py::type_error(std::string("name must be a string, not ") + Py_TYPE(text.ptr())->tp_name);
  }
  Py_ssize_t length = 0;
  const char* characters = PyUnicode_AsUTF8AndSize(text.ptr(), &length);
  if (characters == nullptr) {
    throw py::error_already_set();
  }
  return {characters, static_cast<size_t>(length)};
}

ReduceOp op_of(int number) {
  if (!std::in_range<uint8_t>(number) || name_of(static_cast<ReduceOp>(number)).empty()) {
    throw UnsupportedOp("op must be Average, Sum, Min, Max or Product, not " +
                        std::to_string(number));
  }
  return static_cast<ReduceOp>(number);
}

// Process-wide, so that a handle from before `shutdown()` never names a later request.
int64_t next_handle() {
  static int64_t last = 0;
  return ++last;
}

}  // namespace

py::object PythonQueue::allreduce(py::handle input, py::handle output, int op, double prescale,
                                  double postscale, const Call& call) {
  auto operation = describe(Kind::kAllreduce, input, output, call);
  Signature& signature = operation->request.signature;
  signature.op = op_of(op);
  signature.prescale = prescale;
  signature.postscale = postscale;
  if (segment().geometry().spans_nodes() && Widening::is_needed(signature)) {
    operation->widening.emplace(operation->request);
  }
  return start(std::move(operation), call.blocking);
}

py::object PythonQueue::broadcast(py::handle input, py::handle output, int root, const Call& call) {
  auto operation = describe(Kind::kBroadcast, input, output, call);
  operation->request.signature.root = root;
  return start(std::move(operation), call.blocking);
}

py::object PythonQueue::allgather(py::handle input, const Call& call) {
  auto operation = describe(Kind::kAllgather, input, py::none(), call);
  operation->gathers = true;
  return start(std::move(operation), call.blocking);
}

void PythonQueue::barrier() {
  if (Request request; queue_.try_express(request)) {
    return;
  }
  auto operation = std::make_unique<Operation>();
  operation->result = py::none();
  run(std::move(operation), false);
}

py::object PythonQueue::delegate(const Delegation& delegation, const Call& call) {
  auto operation = begin(delegation.kind, call);
  Request& request = operation->request;
  set_shape(request.signature, delegation.shape);
  request.signature.op = op_of(delegation.op);
  request.signature.prescale = delegation.prescale;
  request.signature.postscale = delegation.postscale;
  request.signature.root = delegation.root;
  request.bytes = delegation.bytes;
  request.ticket = delegation.ticket;
  return start(std::move(operation), call.blocking);
}

py::object PythonQueue::fill(const MissingContribution& missing_contribution,
                             std::optional<uint64_t> ticket, py::handle finish) {
  auto operation = begin(Kind::kJoin, {py::none(), py::none(), finish, false});
  Request& request = operation->request;
  stand_in(request, missing_contribution);
  request.ticket = ticket;
  operation->zeros.resize(ticket ? 0 : request.bytes);
  request.input = request.output = operation->zeros.data();
  return start(std::move(operation), false);
}

py::object PythonQueue::p2p(const P2pCall& p2p_call, const Call& call) {
  auto operation = begin(p2p_call.kind, call);
  Signature& signature = operation->request.signature;
  const TensorView like = view_tensor(p2p_call.like, false);
  set_shape(signature, like.shape);
  signature.dtype = like.dtype;
  signature.op = op_of(p2p_call.op);
  signature.prescale = p2p_call.prescale;
  signature.postscale = p2p_call.postscale;
  signature.root = p2p_call.root;
  auto& spec = operation->spec.emplace(Messenger::Spec{
      .rounds = read_rounds(p2p_call.rounds, operation->owners), .channel = p2p_call.channel});
  const auto mixes = [](const Round& round) { return round.mode == Round::Mode::kMix; };
  if (!can_mix(like.dtype) && std::ranges::any_of(spec.rounds, mixes)) {
    throw std::invalid_argument("a weighted sum needs floating-point numbers");
  }
  operation->gathers = spec.rounds.back().output == nullptr;
  operation->result = p2p_call.rounds[py::int_(-1)][py::int_(3)];
  if (!p2p_call.edges.is_none()) {
    const py::object name =
        call.name.is_none() ? py::object(py::none()) : py::str("the peers in {}").format(call.name);
    operation->edges = describe(Kind::kAllgather, p2p_call.edges, py::none(),
                                {name, py::none(), py::none(), false});
    spec.edges = &operation->edges->request;
    offer_deal(*operation, spec.rounds);
  }
  return start(std::move(operation), call.blocking);
}

void PythonQueue::offer_deal(const Operation& operation, std::span<const Round> rounds) const {
  Operation& roll_call = *operation.edges;
  if (rounds.size() == 1 && roll_call.request.bytes == 0 && least_dealt_bytes_ != SIZE_MAX) {
    roll_call.deal = as_deal(rounds.front(), operation.request.signature,
                             segment().rank(local_rank_).global_rank,
                             segment().geometry().job_ranks, least_dealt_bytes_);
  }
  if (roll_call.deal) {
    roll_call.request.deal = &*roll_call.deal;
    roll_call.request.is_lendable = true;
    roll_call.request.is_timed = current_timeline() != nullptr;
    roll_call.owners = operation.owners;  // After an interrupt it may outlive the operation.
  }
}

bool PythonQueue::has_finished(const Operation& operation) {
  return operation.spec ? messenger().poll(operation.request) : queue_.poll(operation.request);
}

bool PythonQueue::poll(int64_t handle) {
  const Operation& operation = *find(handle)->second;
  const Request& request = operation.request;
  if (!has_finished(operation)) {
    return false;
  }
  const bool is_with_engine = request.ticket && request.status == Request::Status::kDone;
  return !is_with_engine || operation.finish.attr("ready")().cast<bool>();
}

py::object PythonQueue::wait(int64_t handle) {
  // Taken out of the table, so that no other thread can free it while this one lacks the GIL.
  auto entry = pending_.extract(find(handle));
  try {
    wait_interruptibly(*entry.mapped());
  } catch (const py::error_already_set&) {
    pending_.insert(std::move(entry));
    throw;
  }
  return result_of(*entry.mapped());
}

bool PythonQueue::finishes_within(int64_t handle, double seconds) {
  const auto limit = std::chrono::round<Clock::duration>(std::chrono::duration<double>(seconds));
  auto entry = pending_.extract(find(handle));
  try {
    const bool has_finished = wait_interruptibly(*entry.mapped(), Clock::now() + limit);
    pending_.insert(std::move(entry));
    return has_finished;
  } catch (const py::error_already_set&) {
    pending_.insert(std::move(entry));
    throw;
  }
}

void PythonQueue::write_traces() {
  if (const auto timeline = current_timeline()) {
    for (const auto& [handle, operation] : pending_) {
      if (operation->trace && has_finished(*operation)) {
        operation->trace.reset();
      }
    }
    const py::gil_scoped_release released;
    timeline->catch_up();
  }
}

void PythonQueue::stop() {
  has_left_ = true;
  if (messenger_) {
    messenger_->leave();
  }
  queue_.leave();
}

void PythonQueue::leave() {
  stop();
  {
    const py::gil_scoped_release released;
    queue_.loans().wait_until_none();
  }
  // Freeing a tensor can run Python code, which must find the tables already empty.
  const auto pending = std::exchange(pending_, {});
  const auto abandoned = std::exchange(abandoned_, {});
}

std::unique_ptr<PythonQueue::Operation> PythonQueue::begin(Kind kind, const Call& call) {
  auto operation = std::make_unique<Operation>();
  Request& request = operation->request;
  Signature& signature = request.signature;
  signature.kind = kind;
  if (!call.name.is_none()) {
    request.name = text_of(call.name);
  }
  if (!call.alias.is_none()) {
    signature.alias.assign(text_of(call.alias));
  }
  if (!call.finish.is_none()) {
    operation->finish = py::reinterpret_borrow<py::object>(call.finish);
  }
  operation->result = py::none();
  return operation;
}

std::unique_ptr<PythonQueue::Operation> PythonQueue::describe(Kind kind, py::handle input,
                                                              py::handle output, const Call& call) {
  auto operation = begin(kind, call);
  Request& request = operation->request;
  Signature& signature = request.signature;
  TensorView source = view_tensor(input, output.is(input));
  signature.dtype = source.dtype;
  request.input = source.data;
  request.bytes = source.bytes;
  request.rows = set_shape(signature, source.shape);
  operation->input_owner = std::move(source.owner);

  if (output.is(input)) {
    request.output = source.data;
  } else if (kind != Kind::kAllgather) {
    TensorView target = view_tensor(output, true);
    if (target.bytes != request.bytes || target.dtype != signature.dtype) {
      throw std::invalid_argument("the output differs from the input in size or dtype");
    }
    request.output = target.data;
    operation->output_owner = std::move(target.owner);
  }
  operation->result = py::reinterpret_borrow<py::object>(output);
  return operation;
}

py::object PythonQueue::result_of(Operation& operation) {
  Request& request = operation.request;
  request.throw_if_failed();
  if (operation.widening) {
    operation.widening->write_back();
  }
  if (operation.gathers) {
    operation.result = py::cast(Gathered{.block = std::move(request.gathered),
                                         .rows = request.gathered_rows,
                                         .rows_by_source = std::move(request.rows_by_source)});
  }
  return operation.finish ? operation.finish(operation.result) : operation.result;
}

py::object PythonQueue::start(std::unique_ptr<Operation> operation, bool blocking) {
  const int64_t handle = next_handle();
  Request& request = operation->request;
  const Kind kind = request.signature.kind;
  // A daemon overlaps a broadcast's copies with the sending, which is as quick for smaller ones.
  const size_t worth = kind == Kind::kBroadcast ? request.bytes / 4 : request.bytes;
  request.is_lendable = (kind == Kind::kAllreduce || kind == Kind::kBroadcast) &&
                        !operation->spec && !request.ticket && worth >= least_lent_bytes_;
  // A window's own spans cover its requests.
  if (current_timeline() && kind != Kind::kWindow) {
    operation->trace.emplace(current_timeline(), request, handle);
  }
  if (blocking) {
    return run(std::move(operation), true);
  }
  submit(*operation);
  pending_.emplace(handle, std::move(operation));
  return py::int_(handle);
}

void PythonQueue::submit(Operation& operation) {
  if (!operation.spec) {
    queue_.submit(operation.request);
    return;
  }
  if (operation.edges) {
    queue_.submit(operation.edges->request);
  }
  try {
    messenger().submit(operation.request, std::move(*operation.spec));
  } catch (const std::exception&) {
    if (operation.edges) {
      abandon(std::move(operation.edges));
    }
    throw;
  }
}

py::object PythonQueue::run(std::unique_ptr<Operation> operation, bool tries_express) {
  if (operation->edges) {
    run_to_its_end(operation->edges, tries_express);
  }
  run_to_its_end(operation, tries_express);
  return result_of(*operation);
}

void PythonQueue::run_to_its_end(std::unique_ptr<Operation>& operation, bool tries_express) {
  if (operation->spec) {
    Messenger& carrier = messenger();
    const TimedWait timed_wait(segment().rank(local_rank_));
    carrier.submit_and_wait(operation->request, std::move(*operation->spec),
                            timed_wait.next_signal_check());
  } else if (!tries_express || !queue_.try_express(operation->request)) {
    const TimedWait timed_wait(segment().rank(local_rank_));
    queue_.submit_and_wait(operation->request, timed_wait.next_signal_check());
  }
  try {
    wait_interruptibly(*operation);
  } catch (const py::error_already_set&) {
    abandon(std::move(operation));
    throw;
  }
}

void PythonQueue::abandon(std::unique_ptr<Operation> operation) {
  if (operation->spec || !queue_.withdraw(operation->request)) {
    std::erase_if(abandoned_, [](const auto& earlier) {
      return earlier->request.finished() && (!earlier->edges || earlier->edges->request.finished());
    });
    abandoned_.push_back(std::move(operation));
  }
}

bool PythonQueue::wait_interruptibly(const Operation& operation, Clock::time_point deadline) {
  const auto finishes = [&](const Operation* part) {
    while (part != nullptr && !part->request.finished()) {
      if (PyErr_CheckSignals() != 0) {
        throw py::error_already_set();
      }
      Messenger* carrier = part->spec ? &messenger() : nullptr;
      const TimedWait timed_wait(segment().rank(local_rank_));
      const auto until = std::min(timed_wait.next_signal_check(), deadline);
      if (carrier != nullptr) {
        carrier->wait(part->request, until);
      } else {
        queue_.wait(part->request, until);
      }
      if (until == deadline && !part->request.finished()) {
        return false;
      }
    }
    return true;
  };
  return finishes(operation.edges.get()) && finishes(&operation);
}

// Made on first use, so that other jobs have neither its thread nor its memory.
Messenger& PythonQueue::messenger() {
  if (!messenger_ && has_left_) {
    throw PeerLost("this rank has shut down");
  }
  return messenger_ ? *messenger_ : messenger_.emplace(queue_, local_rank_, p2p_doorbell_);
}

PythonQueue::Operations::iterator PythonQueue::find(int64_t handle) {
  const auto entry = pending_.find(handle);
  if (entry == pending_.end() && has_left_) {
    // Another thread may still hold one of the handles that `leave` has discarded.
    throw PeerLost("this rank has left the generation in which the request began");
  }
  if (entry == pending_.end()) {
    throw std::invalid_argument("handle " + std::to_string(handle) +
                                " is unknown, or has been synchronized already");
  }
  return entry;
}

}  // namespace shoal
