#include "net/zmq_sockets.h"

#include <algorithm>
#include <cerrno>
#include <chrono>
#include <system_error>

namespace shoal {
namespace {

constexpr int kDoNotWait = 1;
constexpr int kMoreFollows = 2;
constexpr int16_t kReadable = 1;

// False if there was nothing to do.
bool has_worked(int outcome) {
  if (outcome < 0 && errno != EAGAIN && errno != EINTR) {
    throw std::system_error(errno, std::generic_category(), "ZeroMQ has failed");
  }
  return outcome >= 0;
}

}  // namespace

ZmqSockets::ZmqSockets(const std::function<void*(const char*)>& find_function, void* server,
                       void* client)
    : server_(server),
      client_(client),
      send_(reinterpret_cast<decltype(send_)>(find_function("zmq_send"))),
      poll_(reinterpret_cast<decltype(poll_)>(find_function("zmq_poll"))),
      open_(reinterpret_cast<decltype(open_)>(find_function("zmq_msg_init"))),
      receive_(reinterpret_cast<decltype(receive_)>(find_function("zmq_msg_recv"))),
      data_(reinterpret_cast<decltype(data_)>(find_function("zmq_msg_data"))),
      has_more_(reinterpret_cast<decltype(has_more_)>(find_function("zmq_msg_more"))),
      close_(reinterpret_cast<decltype(close_)>(find_function("zmq_msg_close"))) {}

void ZmqSockets::send(std::string_view route, std::string_view head, std::string_view body) {
  void* socket = route.empty() ? client_ : server_;
  frame_.assign(head).append(body);
  if (route.empty() ||
      has_worked(send_(socket, route.data(), route.size(), kDoNotWait + kMoreFollows))) {
    has_worked(send_(socket, frame_.data(), frame_.size(), kDoNotWait));
  }
}

std::optional<ZmqSockets::Frame> ZmqSockets::receive(bool from_parent) {
  void* socket = from_parent ? client_ : server_;
  Frame frame;
  bool has_more = false;
  if (!read(socket, from_parent ? frame.bytes : frame.route, has_more)) {
    return std::nullopt;
  }
  while (has_more && read(socket, frame.bytes, has_more)) {
  }
  return frame;
}

ZmqSockets::Ready ZmqSockets::wait(int doorbell, Clock::time_point deadline) {
  std::array<PollItem, 3> items{{{nullptr, doorbell, kReadable, 0},
                                 {server_, -1, kReadable, 0},
                                 {client_, -1, kReadable, 0}}};
  long milliseconds = -1;
  if (deadline != kNever) {
    const auto left = std::chrono::ceil<std::chrono::milliseconds>(deadline - Clock::now());
    milliseconds = std::max<long>(0, left.count());
  }
  has_worked(poll_(items.data(), client_ == nullptr ? 2 : 3, milliseconds));
  return {items[0].ready != 0, items[1].ready != 0, items[2].ready != 0};
}

bool ZmqSockets::read(void* socket, std::string& bytes, bool& has_more) {
  Message message{};
  open_(&message);
  const int size = receive_(&message, socket, kDoNotWait);
  if (has_worked(size)) {
    bytes.assign(static_cast<const char*>(data_(&message)), size);
    has_more = has_more_(&message) != 0;
  }
  close_(&message);
  return size >= 0;
}

}  // namespace shoal
