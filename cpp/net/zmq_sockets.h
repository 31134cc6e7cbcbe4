#pragma once

#include <array>
#include <cstddef>
#include <cstdint>
#include <functional>
#include <optional>
#include <string>
#include <string_view>

#include "base/bell.h"

namespace shoal {

// A node's two sockets in the tree: a ROUTER for its children, and a DEALER to its parent, which
// the root lacks. They are made and closed elsewhere, and one thread at a time uses them.
//
// The functions come from the libzmq that made them, so the core links against none.
class ZmqSockets {
 public:
  struct Frame {
    // Empty if it is from the parent.
    std::string route;
    std::string bytes;
  };

  ZmqSockets(const std::function<void*(const char*)>& find_function, void* server, void* client);

  // A frame for a child that is not connected is dropped.
  void send(std::string_view route, std::string_view head, std::string_view body);
  // Does not wait.
  std::optional<Frame> receive(bool from_parent);

  struct Ready {
    bool doorbell = false;
    bool children = false;
    bool parent = false;
  };
  Ready wait(int doorbell, Clock::time_point deadline);

 private:
  // As in zmq.h.
  struct Message {
    alignas(sizeof(void*)) std::array<std::byte, 64> opaque;
  };
  struct PollItem {
    void* socket;
    int descriptor;
    int16_t events;
    int16_t ready;
  };

  bool read(void* socket, std::string& bytes, bool& has_more);

  void* server_;
  void* client_;
  int (*send_)(void* socket, const void* data, size_t bytes, int flags);
  int (*poll_)(PollItem* items, int count, long milliseconds);
  int (*open_)(Message* message);
  int (*receive_)(Message* message, void* socket, int flags);
  void* (*data_)(Message* message);
  int (*has_more_)(const Message* message);
  int (*close_)(Message* message);
  std::string frame_;
};

}  // namespace shoal
