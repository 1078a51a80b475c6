// One connection: cuts the incoming bytes into frames, and writes frames out whole and in order.
#pragma once

#include <deque>
#include <memory>
#include <optional>

#include "transport/connection.h"
#include "transport/frame.h"

namespace allsum {

// Where a payload should be read to. With no address it goes into a block from the pool.
struct Placement {
  std::byte* address = nullptr;
  Client* client = nullptr;
};

class Lane {
 public:
  class Handler {
   public:
    virtual Placement place(const Header& header) = 0;
    // A frame that was placed has no payload here.
    virtual void arrived(Lane& lane, Frame frame) = 0;
    virtual std::optional<Frame> next_data(Lane& lane) = 0;
    virtual void written(Frame& frame) = 0;

   protected:
    ~Handler() = default;
  };

  struct Spec {
    Hop hop;
    std::uint32_t number;      // Among the lanes between these two ranks; the same at both ends.
    std::size_t batch_bytes;   // How much may queue where it can no longer be overtaken.
    std::size_t relay_window;  // For each count of hops to go; the same at both ends.
  };

  Lane(const Spec& spec, std::unique_ptr<Connection> pipe, Pool& pool, Handler& handler);

  const Spec& spec() const { return spec_; }
  Connection& pipe() const { return *pipe_; }

  // Reads a bounded amount. Throws Malformed.
  Moved read();

  // Control frames go before any data that has not been picked yet.
  void send_control(Frame frame) { control_.push_back(std::move(frame)); }

  // Writes a bounded amount, and returns whether any byte left.
  bool write();
  bool blocked() const { return blocked_; }
  std::deque<Frame>& begun() { return writing_; }
  bool drained() const { return writing_.empty() && control_.empty(); }

  // Stops using the client's memory. Frames that have begun are still finished, to keep framing.
  void forget(const Client* client);

  // Gives up all frames, as if none had been written.
  void abandon();

  // Relayed bytes by hops to go: those we sent that the peer still holds, and those that we have
  // passed on without telling it yet.
  std::vector<std::size_t> lent, owed;
  bool said_bye = false;

 private:
  enum class Phase { kHeader, kRoute, kPayload };

  void consume(Bytes bytes);
  void finish_phase();
  void expect(Phase phase, void* address, std::size_t bytes);
  void fill_batch();
  void retire(std::size_t bytes);

  Spec spec_;
  std::unique_ptr<Connection> pipe_;
  Pool& pool_;
  Handler& handler_;

  Frame reading_;
  Phase phase_ = Phase::kHeader;
  std::byte* target_ = nullptr;
  std::size_t missing_ = 0;
  const Client* placed_by_ = nullptr;
  bool discard_ = false;

  std::deque<Frame> control_, writing_;
  std::size_t written_ = 0;  // Of the first frame in `writing_`.
  bool blocked_ = false;
  bool write_ended_ = false;
  int write_error_ = 0;
};

}  // namespace allsum
