// Which of this rank's messages a relay may still hold.
//
// A lane's acknowledgement shows only that the first relay has a message. So at each tick the
// sender asks the receiver for a receipt, with one request under way for each group and receiver.
// A request can overtake messages, on a parallel lane or at a relay, so it names them by number.
#pragma once

#include <functional>
#include <map>
#include <set>

#include "transport/frame.h"

namespace allsum {

class Context;

class Receipts {
 public:
  using Channel = std::pair<std::uint64_t, Rank>;  // A group, and the rank at the other end.

  explicit Receipts(Context& context) : context_(context) {}

  // Call it once all of the message has been written, for each route that it took.
  void note_message(std::uint64_t group, std::uint64_t number, const Route& route);
  void send_requests();
  void repeat_requests();  // After a fault that may have lost some.
  // Records a loss if it may have held a message for a rank that is not `gone`.
  void relay_ended(Rank relay, const std::function<bool(Rank)>& gone);
  void forget_group(std::uint64_t group);
  void forget_all() { unconfirmed_.clear(); }

  void receive(const Header& header);
  // Answers the requests for which the channel's messages up to that number have `arrived`.
  void answer(const std::function<bool(Channel, std::uint64_t)>& arrived);

  std::set<Rank> owing() const;  // The receivers of unconfirmed messages.

 private:
  struct Request {
    std::uint64_t serial = 0, last_message = 0;
  };
  struct Unconfirmed {
    std::set<Rank> before, since;  // The relays of the messages before our last request, and since.
    std::uint64_t serial = 0;      // Of that request.
    std::uint64_t last_message = 0;
  };

  Context& context_;
  std::uint64_t serial_ = 0;
  std::map<Channel, Unconfirmed> unconfirmed_;
  std::map<Channel, Request> owed_;  // The newest request of each.
};

}  // namespace allsum
