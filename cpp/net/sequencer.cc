#include "net/sequencer.h"

#include <algorithm>
#include <stdexcept>
#include <utility>

namespace shoal {
namespace {

// Far below what ZeroMQ is told to accept.
constexpr size_t kMessageBytes = 2 * kMiB;

bool is_named(const Submission& submission, std::string_view name) {
  return submission.named && submission.name.view() == name;
}

bool can_fuse(const Claim& first, const Claim& second) {
  const Signature& ours = first.submission.signature;
  const Signature& theirs = second.submission.signature;
  return (first.openers | second.openers) == 0 && first.reduces() == second.reduces() &&
         (!first.reduces() || (ours.dtype == theirs.dtype && ours.op == theirs.op));
}

}  // namespace

Sequencer::Sequencer(Options options, Listener& listener)
    : options_(std::move(options)),
      place_(TreePlace::of(options_.node, options_.nodes)),
      listener_(listener) {}

void Sequencer::announce(Claim claim) {
  if (is_named(claim.submission, options_.join_begins)) {
    has_joined_ = true;
    report_joining();
    for (const auto& [key, submission] : awaited_) {
      listener_.invite(key, submission);
    }
  } else if (is_named(claim.submission, options_.join_ends)) {
    join_end_ = claim.key;
  }
  add(0, std::move(claim));
}

void Sequencer::receive(int node, std::string_view message) {
  const auto child = std::ranges::find(place_.children, node);
  if (child != place_.children.end()) {
    receive_from_child(1 + (child - place_.children.begin()), message);
  } else {
    listener_.send(place_.children, std::string(message));
    obey(message);
  }
}

void Sequencer::tell_all(std::string_view note) {
  close_delegation();
  record(Type::kNote).write(note);
}

bool Sequencer::ship_next() {
  if (large_.empty()) {
    return false;
  }
  std::list<Claim> plan;
  size_t bytes = 0;
  for (auto next = large_.begin(); next != large_.end();) {
    const auto claim = next++;
    if (plan.empty() || can_fuse(plan.front(), *claim)) {
      bytes += std::ranges::max(claim->sizes);
      if (!plan.empty() && (bytes > options_.fusion_bytes ||
                            (plan.size() * claim->sizes.size() * 8) > kMessageBytes)) {
        break;
      }
      plan.splice(plan.end(), large_, claim);
    }
  }
  const Signature& signature = plan.front().submission.signature;
  RecordWriter& writer = record(Type::kShipment);
  writer.write(plan.front().reduces(), signature.dtype, signature.op, plan.front().openers,
               uint64_t{plan.size()});
  for (const Claim& claim : plan) {
    writer.write(claim.key, claim.sizes, claim.rows);
  }
  return true;
}

void Sequencer::flush() {
  close_delegation();
  while (!outgoing_.empty()) {
    for (RecordWriter& message : std::exchange(outgoing_, {})) {
      if (is_root()) {
        receive(-1, message.bytes);
      } else {
        listener_.send({&place_.parent, 1}, std::move(message.bytes));
      }
    }
  }
}

void Sequencer::add(size_t index, Claim claim) {
  const Digest key = claim.key;
  Pending& pending = pending_[key];
  pending.parts.resize(1 + place_.children.size());
  if (pending.parts[index]) {
    throw std::invalid_argument("a node has announced a request twice");
  }
  if (++pending.arrived < pending.parts.size()) {
    if (pending.arrived == 1 && is_any_joined_) {
      show(key, claim.submission);
    }
    pending.parts[index] = std::move(claim);
    return;
  }
  std::vector<Claim> parts;
  parts.reserve(pending.parts.size());
  for (std::optional<Claim>& part : pending.parts) {
    parts.push_back(part ? std::move(*part) : std::exchange(claim, {}));
  }
  pending_.erase(key);
  if (is_root()) {
    decide(Claim::join(parts));
  } else {
    Claim::join(parts).write(record(Type::kClaim));
  }
}

void Sequencer::decide(Claim claim) {
  shown_.erase(claim.key);
  if (claim.route == Route::kStreamed) {
    large_.push_back(std::move(claim));
  } else if (claim.route == Route::kLent) {
    record(Type::kLoan).write(claim.key, claim.openers);
  } else if (claim.route == Route::kDelegated) {
    if (delegation_bytes_ + claim.sizes.at(0) > options_.fusion_bytes) {
      close_delegation();
    }
    delegation_.push_back(claim.key);
    delegation_bytes_ += claim.sizes[0];
  } else {
    record(Type::kResult)
        .write(claim.key, claim.payload, claim.rows, claim.route == Route::kMismatch);
  }
}

void Sequencer::close_delegation() {
  if (!delegation_.empty()) {
    record(Type::kDelegation).write(std::exchange(delegation_, {}));
    delegation_bytes_ = 0;
  }
}

void Sequencer::show(const Digest& key, const Submission& submission) {
  const bool is_of_join =
      is_named(submission, options_.join_begins) || is_named(submission, options_.join_ends);
  if (!is_of_join && (!is_root() || shown_.insert(key).second)) {
    record(Type::kShown).write(key, submission);
  }
}

void Sequencer::pass_note_up(int32_t node, std::string_view note) {
  if (is_root()) {
    listener_.hear(node, note);
  } else {
    record(Type::kNote).write(node, note);
  }
}

void Sequencer::receive_from_child(size_t index, std::string_view message) {
  for (RecordReader reader(message); !reader.rest().empty();) {
    const auto type = reader.next<Type>();
    if (type == Type::kClaim) {
      add(index, Claim::read(reader));
    } else if (type == Type::kShown) {
      const auto key = reader.next<Digest>();
      show(key, reader.next<Submission>());
    } else if (type == Type::kJoined) {
      report_joining();
    } else if (type == Type::kNote) {
      const auto node = reader.next<int32_t>();
      pass_note_up(node, reader.next<std::string_view>());
    } else {
      throw std::invalid_argument("a message from another node is malformed");
    }
  }
}

void Sequencer::obey(std::string_view message) {
  std::vector<Result> results;
  for (RecordReader reader(message); !reader.rest().empty();) {
    if (const auto type = reader.next<Type>(); type == Type::kResult) {
      Result& result = results.emplace_back();
      reader.read(result.key, result.data, result.rows, result.is_refused);
      note_decision(result.key);
    } else {
      listener_.deliver(std::exchange(results, {}));
      obey_other(type, reader);
    }
  }
  listener_.deliver(results);
}

void Sequencer::obey_other(Type type, RecordReader& reader) {
  if (type == Type::kDelegation) {
    const auto keys = reader.next<std::vector<Digest>>();
    std::ranges::for_each(keys, [this](const Digest& key) { note_decision(key); });
    listener_.delegate(keys);
  } else if (type == Type::kLoan) {
    const auto key = reader.next<Digest>();
    note_decision(key);
    listener_.lend(key, reader.next<Openers>());
  } else if (type == Type::kShipment) {
    const auto reduces = reader.next<bool>();
    const auto dtype = reader.next<DType>();
    const auto op = reader.next<ReduceOp>();
    const auto openers = reader.next<Openers>();
    Shipment shipment = reduces ? Shipment{dtype, op, openers, {}} : Shipment{};
    for (auto count = reader.next<uint64_t>(); count > 0; --count) {
      Shipment::Item& item = shipment.items.emplace_back();
      reader.read(item.key, item.sizes, item.rows);
      note_decision(item.key);
    }
    listener_.ship(std::move(shipment));
  } else if (type == Type::kShown) {
    const auto key = reader.next<Digest>();
    const Submission& submission = awaited_[key] = reader.next<Submission>();
    if (has_joined_) {
      listener_.invite(key, submission);
    }
  } else if (type == Type::kJoined) {
    begin_joining();
  } else if (type == Type::kNote) {
    listener_.hear(-1, reader.next<std::string_view>());
  } else {
    throw std::invalid_argument("a message from another node is malformed");
  }
}

void Sequencer::note_decision(const Digest& key) {
  awaited_.erase(key);
  if (has_joined_ && key == join_end_) {
    is_any_joined_ = has_joined_ = false;
  }
}

void Sequencer::report_joining() {
  if (!is_any_joined_) {
    record(Type::kJoined);
  }
}

void Sequencer::begin_joining() {
  if (std::exchange(is_any_joined_, true)) {
    return;
  }
  for (const auto& [key, pending] : pending_) {
    for (const std::optional<Claim>& part : pending.parts) {
      if (part) {
        show(key, part->submission);
        break;
      }
    }
  }
}

RecordWriter& Sequencer::record(Type type) {
  if (outgoing_.empty() || outgoing_.back().bytes.size() >= kMessageBytes) {
    outgoing_.emplace_back();
  }
  outgoing_.back().write(type);
  return outgoing_.back();
}

}  // namespace shoal
