// Encodes this node's stream and decodes its neighbours', by a program that Python derives from a
// schedule's proof.
//
// Pieces are cut into stripes, and a stream holds every packet of the first stripe, then of the
// second, and so on. All streams have that layout, so one position serves for all of them.
// Encoding runs ahead of it as far as its inputs are known, and decoding never passes encoding:
// that is what lets a program reuse a scratch slot after its last use.
#pragma once

#include <cstddef>
#include <span>
#include <vector>

#include "base/serial.h"

namespace allsum::coded {

struct CoderProgram {
  // Slots number first the pieces given, then those wanted, then scratch.
  using Slots = std::vector<std::uint32_t>;
  struct Decode {
    std::uint32_t neighbour, target;
    Slots known;  // The packet's other terms.
  };
  struct Packet {
    Slots terms;
    std::uint32_t after;  // How many packets must be decoded before this one can be made.
    std::vector<Decode> decodes;
  };

  static CoderProgram read(Bytes words);

  std::uint32_t neighbours, given, wanted, scratch;
  std::vector<Packet> packets;
};

class Coder {
 public:
  // A piece may be a byte shorter than `piece_bytes`, and then ends in an implied zero.
  Coder(const CoderProgram& program, std::vector<std::span<std::byte>> pieces,
        std::size_t piece_bytes, std::size_t stripe_bytes);

  // Writes as much of the stream as fits and is known, and returns how much that was.
  std::size_t encode(std::span<std::byte> room);
  // Reads equally much of each neighbour's stream, and returns how much.
  std::size_t decode(std::span<const Bytes> heard);

  bool encoded() const { return encoding_.stripe >= piece_bytes_; }
  bool decoded() const { return decoding_.stripe >= piece_bytes_; }

 private:
  struct Position {
    std::size_t stripe = 0;  // Where it starts in a piece.
    std::size_t packet = 0, offset = 0;
  };

  std::size_t length(const Position& at) const;
  std::size_t reached(const Position& cursor, std::size_t stripe, std::size_t packet) const;
  void advance(Position& at, std::size_t bytes) const;
  std::span<std::byte> view(std::uint32_t slot, const Position& at, std::size_t bytes);

  const CoderProgram& program_;
  std::vector<std::span<std::byte>> pieces_;
  std::size_t piece_bytes_, stripe_bytes_;
  std::vector<std::byte> scratch_;
  Position encoding_, decoding_;
};

}  // namespace allsum::coded
