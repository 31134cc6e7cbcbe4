#include "p2p/operation.h"

#include <algorithm>
#include <new>
#include <stdexcept>
#include <utility>

#include "base/errors.h"

namespace shoal {
namespace {

// More would leave the cache before a reader on the same node came to them.
constexpr size_t kChunksAhead = 3;

void require_rank(int rank, const Geometry& geometry) {
  if (rank < 0 || rank >= geometry.job_ranks) {
    throw std::invalid_argument("there is no rank " + std::to_string(rank) +
                                ": the job has ranks 0 to " +
                                std::to_string(geometry.job_ranks - 1));
  }
}

// What a rank sends to itself is read where it lies.
void short_circuit(Round& round, int own_rank) {
  const auto input = std::ranges::find(round.inputs, own_rank, &Input::rank);
  for (Outgoing& message : round.messages) {
    const auto own = std::ranges::find(message.recipients, own_rank, &Recipient::rank);
    if (own != message.recipients.end() && input != round.inputs.end() && !input->message) {
      input->own_data = message.data;
      input->message = std::make_shared<Incoming>();
      input->message->is_open = input->message->is_closed = true;
      input->message->total_bytes = message.bytes;
      input->message->rows = message.rows;
      input->message->weight = own->weight;
      message.recipients.erase(own);
    }
  }
  std::erase_if(round.messages, [](const Outgoing& message) { return message.recipients.empty(); });
}

}  // namespace

P2pOperation::P2pOperation(Request& request, std::vector<Round> rounds, const Geometry& geometry,
                           int own_rank)
    : request_(request),
      rounds_(std::move(rounds)),
      budget_(geometry.p2p_bytes),
      keeps_pace_(!geometry.crowded),
      own_rank_(own_rank) {
  for (Round& round : rounds_) {
    if (round.mode != Round::Mode::kConcatenate && round.inputs.empty()) {
      throw std::invalid_argument("there is nothing to combine");
    }
    for (const Input& input : round.inputs) {
      require_rank(input.rank, geometry);
    }
    short_circuit(round, own_rank);
    for (Outgoing& message : round.messages) {
      for (const Recipient& recipient : message.recipients) {
        require_rank(recipient.rank, geometry);
      }
      messages_.push_back(&message);
    }
  }
}

bool P2pOperation::open(Endpoint& endpoint, MessageMatcher& matcher, uint64_t first_serial) {
  first_serial_ = first_serial;
  for (; opened_ < messages_.size(); ++opened_) {
    messages_[opened_]->serial = first_serial + opened_;
    if (!send_chunk(endpoint, *messages_[opened_], true,
                    opened_ < rounds_.front().messages.size())) {
      return false;
    }
  }
  for (Round& round : rounds_) {
    for (Input& input : round.inputs) {
      if (!input.message) {
        input.message = matcher.expect(request_.key, input.rank, *this);
      }
    }
  }
  expects_ = true;
  return true;
}

P2pOperation::Step P2pOperation::step(Endpoint& endpoint) {
  if (round_ < rounds_.size()) {
    bool is_held_back = false;
    const bool has_received = receive(endpoint);
    const bool has_sent = send(endpoint, is_held_back);
    if (is_round_done()) {
      reading_.reset();
      ++round_;
    } else if (!has_sent && !has_received) {
      return is_held_back ? Step::kHeldBack : Step::kBlocked;
    }
  }
  if (round_ < rounds_.size()) {
    return Step::kMoved;
  }
  const auto is_out = [](const Outgoing* message) { return message->chunks_out > 0; };
  const bool must_wait = waits_for_returns_ && endpoint.bytes_out() > budget_ &&
                         std::ranges::any_of(messages_, is_out);
  return must_wait ? Step::kHeldBack : Step::kFinished;
}

ChunkHeader P2pOperation::header_for(const Outgoing& message) const {
  return {.key = request_.key,
          .serial = message.serial,
          .total_bytes = message.bytes,
          .rows = message.rows,
          .source = own_rank_,
          .for_daemon = !message.request.empty()};
}

bool P2pOperation::send_chunk(Endpoint& endpoint, Outgoing& message, bool opens, bool with_data) {
  ChunkHeader header = header_for(message);
  header.opens = opens;
  header.bytes = with_data ? std::min(kP2pChunkBytes, message.bytes - message.sent_bytes) : 0;
  std::string_view note;
  if (opens) {
    const auto* signature = reinterpret_cast<const char*>(&request_.signature);
    note = header.for_daemon ? message.request : std::string_view(signature, sizeof(Signature));
  }
  if (endpoint.send(header, message.recipients, note, message.data + message.sent_bytes) ==
      nullptr) {
    return false;
  }
  message.sent_bytes += header.bytes;
  ++message.chunks_out;
  return true;
}

bool P2pOperation::send_error(Endpoint& endpoint, Outgoing& message) {
  ChunkHeader header = header_for(message);
  header.is_error = true;
  header.bytes = std::min(kP2pChunkBytes, request_.failure.size());
  const auto* reason = reinterpret_cast<const std::byte*>(request_.failure.data());
  if (endpoint.send(header, message.recipients, {}, reason) == nullptr) {
    return false;
  }
  message.sent_bytes = message.bytes;
  ++message.chunks_out;
  return true;
}

// After a failure the round under way still sends what it has, but later ones have nothing valid.
bool P2pOperation::send(Endpoint& endpoint, bool& is_held_back) {
  bool has_sent = false;
  for (Outgoing& message : rounds_[round_].messages) {
    const auto is_near = [&](const Recipient& each) { return endpoint.is_local(each.rank); };
    if (message.sent_bytes == message.bytes || (keeps_pace_ && message.chunks_out >= kChunksAhead &&
                                                std::ranges::all_of(message.recipients, is_near))) {
      continue;
    }
    const bool may_send = message.chunks_out == 0 || endpoint.bytes_out() < budget_;
    const bool is_invalid = has_failed() && round_ > failed_round_;
    const bool sent = is_invalid ? send_error(endpoint, message)
                                 : may_send && send_chunk(endpoint, message, false, true);
    (sent ? has_sent : is_held_back) = true;
  }
  return has_sent;
}

bool P2pOperation::receive(Endpoint& endpoint) {
  const auto& inputs = rounds_[round_].inputs;
  bool are_open = true;
  for (const Input& input : inputs) {
    are_open &= input.message->is_open;
    if (const auto& reason = input.message->error) {
      fail(Request::Status::kMismatch, *reason);
    }
  }
  if (are_open && !reading_ && !has_failed()) {
    begin_reading(endpoint);
  }
  if (!has_failed()) {
    return reading_ && reading_->step();
  }
  for (const Input& input : inputs) {
    for (Chunk* chunk : std::exchange(input.message->chunks, {})) {
      endpoint.release(*chunk);
    }
  }
  return false;
}

void P2pOperation::begin_reading(Endpoint& endpoint) {
  const Signature& ours = request_.signature;
  for (const Input& input : rounds_[round_].inputs) {
    if (const auto& theirs = input.message->signature;
        theirs && theirs->digest() != ours.digest()) {
      fail(Request::Status::kMismatch,
           describe_mismatch(request_.describe(), properties_of(ours), own_rank_,
                             properties_of(*theirs), input.rank));
      return;
    }
  }
  try {
    reading_.emplace(rounds_[round_], request_, endpoint);
  } catch (const Mismatch& mismatch) {
    fail(Request::Status::kMismatch, mismatch.what());
  } catch (const std::bad_alloc&) {
    fail(Request::Status::kOutOfMemory, "rank " + std::to_string(own_rank_) + " is out of memory");
  }
}

void P2pOperation::fail(Request::Status status, std::string reason) {
  if (!has_failed()) {
    outcome_ = status;
    failed_round_ = round_;
    request_.failure = std::move(reason);
  }
}

bool P2pOperation::is_round_done() const {
  const Round& round = rounds_[round_];
  const auto is_sent = [](const Outgoing& each) { return each.sent_bytes == each.bytes; };
  const auto is_closed = [](const Input& input) { return input.message->is_closed; };
  return (has_failed() ? std::ranges::all_of(round.inputs, is_closed)
                       : reading_ && reading_->is_done()) &&
         std::ranges::all_of(round.messages, is_sent);
}

bool P2pOperation::is_long() const {
  const auto is_large = [](const Outgoing* message) { return message->bytes > kP2pChunkBytes; };
  return rounds_.size() > 1 || rounds_.front().output_bytes > kP2pChunkBytes ||
         std::ranges::any_of(messages_, is_large);
}

bool P2pOperation::asks_daemon() const {
  return !messages_.empty() && !messages_.front()->request.empty();
}

std::vector<int> P2pOperation::awaited() const {
  std::vector<int> ranks;
  const bool has_rounds_left = round_ < rounds_.size();
  if (expects_ && has_rounds_left) {
    for (const Input& input : rounds_[round_].inputs) {
      if (!input.message->is_closed) {
        ranks.push_back(input.rank);
      }
    }
  }
  for (const Outgoing* message : messages_) {
    if (message->chunks_out > 0 && (message->sent_bytes < message->bytes || !has_rounds_left)) {
      for (const Recipient& recipient : message->recipients) {
        ranks.push_back(recipient.rank);
      }
    }
  }
  std::ranges::sort(ranks);
  ranks.erase(std::ranges::unique(ranks).begin(), ranks.end());
  return ranks;
}

}  // namespace shoal
