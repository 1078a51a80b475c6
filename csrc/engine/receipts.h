// Which of this rank's messages a relay may still hold.
//
// A lane's acknowledgement shows only that the first relay has a message. So the sender asks the
// receiver for a receipt, at each tick and when it closes, with one request under way at a time.
#pragma once

#include <functional>
#include <map>
#include <set>

#include "transport/frame.h"

namespace allsum {

class Context;

class Receipts {
 public:
  explicit Receipts(Context& context) : context_(context) {}

  void note_message(const Route& route);  // Once all of it has been written.
  void request();
  void request_and_await();
  void repeat_requests();  // After a fault that may have lost some. None is awaited any more.
  void forget_messages();  // The user has been told that they may be lost.

  void receive(const Header& header);
  // At a relay, a request overtakes the data of a large message, so its answer may have to wait.
  void answer(const std::function<bool(Rank)>& still_receiving_from);

  bool awaits(Rank receiver) const;
  std::vector<Rank> receivers_behind(Rank relay) const;  // Those with unconfirmed messages.

 private:
  struct Unconfirmed {
    std::set<Rank> before, since;  // The relays of the messages before our last request, and since.
    std::uint64_t serial = 0;      // Of that request.
    bool awaited = false;
  };

  void request(Rank receiver, Unconfirmed& messages);

  Context& context_;
  std::uint64_t serial_ = 0;
  std::map<Rank, Unconfirmed> unconfirmed_;  // By receiver.
  std::map<Rank, std::uint64_t> owed_;       // By sender: the serial of its newest request.
};

}  // namespace allsum
