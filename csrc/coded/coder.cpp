#include "coded/coder.h"

#include <algorithm>

namespace allsum::coded {
namespace {

void xor_into(std::span<std::byte> target, Bytes source) {
  const std::size_t bytes = std::min(target.size(), source.size());
  std::byte* __restrict into = target.data();
  const std::byte* __restrict from = source.data();
  for (std::size_t at = 0; at < bytes; ++at) into[at] ^= from[at];
}

}  // namespace

CoderProgram CoderProgram::read(Bytes words) {
  Reader reader(words);
  CoderProgram program{};
  for (auto* count : {&program.neighbours, &program.given, &program.wanted, &program.scratch}) {
    *count = reader.below(1 << 30);
  }
  const std::uint32_t slots = program.given + program.wanted + program.scratch;
  program.packets.resize(reader.count());
  for (std::size_t number = 0; Packet & packet : program.packets) {
    packet.terms = reader.numbers(slots);
    packet.after = reader.below(++number);
    packet.decodes.resize(reader.count());
    for (Decode& decode : packet.decodes) {
      decode = {reader.below(program.neighbours), reader.below(slots), reader.numbers(slots)};
      require(decode.target >= program.given, "a program that overwrites its input");
    }
  }
  return program;
}

Coder::Coder(const CoderProgram& program, std::vector<std::span<std::byte>> pieces,
             std::size_t piece_bytes, std::size_t stripe_bytes)
    : program_(program),
      pieces_(std::move(pieces)),
      piece_bytes_(program.packets.empty() ? 0 : piece_bytes),
      stripe_bytes_(std::min(stripe_bytes, piece_bytes)),
      scratch_(program.scratch * stripe_bytes_) {
  require(pieces_.size() == program.given + program.wanted && stripe_bytes > 0,
          "pieces that do not fit the program");
}

std::size_t Coder::encode(std::span<std::byte> room) {
  std::size_t written = 0;
  while (!encoded() && written < room.size()) {
    const CoderProgram::Packet& packet = program_.packets[encoding_.packet];
    const std::size_t known =
        packet.after ? reached(decoding_, encoding_.stripe, packet.after - 1) : length(encoding_);
    const std::size_t bytes = std::min(known - encoding_.offset, room.size() - written);
    if (bytes == 0) break;
    const auto target = room.subspan(written, bytes);
    std::ranges::fill(target, std::byte{});
    for (std::uint32_t slot : packet.terms) xor_into(target, view(slot, encoding_, bytes));
    advance(encoding_, bytes);
    written += bytes;
  }
  return written;
}

std::size_t Coder::decode(std::span<const Bytes> heard) {
  const std::size_t common = std::ranges::min(heard, {}, &Bytes::size).size();
  std::size_t read = 0;
  while (!decoded() && read < common) {
    const std::size_t sent = reached(encoding_, decoding_.stripe, decoding_.packet);
    const std::size_t bytes = std::min(sent - decoding_.offset, common - read);
    if (bytes == 0) break;
    for (const CoderProgram::Decode& step : program_.packets[decoding_.packet].decodes) {
      const auto target = view(step.target, decoding_, bytes);
      std::copy_n(heard[step.neighbour].begin() + read, target.size(), target.begin());
      for (std::uint32_t slot : step.known) xor_into(target, view(slot, decoding_, bytes));
    }
    advance(decoding_, bytes);
    read += bytes;
  }
  return read;
}

std::size_t Coder::length(const Position& at) const {
  return std::min(stripe_bytes_, piece_bytes_ - at.stripe);
}

// How many bytes of one packet of one stripe `cursor` has passed.
std::size_t Coder::reached(const Position& cursor, std::size_t stripe, std::size_t packet) const {
  const auto order = std::pair(cursor.stripe, cursor.packet) <=> std::pair(stripe, packet);
  return order > 0 ? length({stripe}) : order == 0 ? cursor.offset : 0;
}

void Coder::advance(Position& at, std::size_t bytes) const {
  if ((at.offset += bytes) < length(at)) return;
  at.offset = 0;
  if (++at.packet == program_.packets.size()) at = {at.stripe + stripe_bytes_};
}

std::span<std::byte> Coder::view(std::uint32_t slot, const Position& at, std::size_t bytes) {
  if (slot >= pieces_.size()) {
    return std::span(scratch_).subspan((slot - pieces_.size()) * stripe_bytes_ + at.offset, bytes);
  }
  const auto piece = pieces_[slot];
  const auto rest = piece.subspan(std::min(at.stripe + at.offset, piece.size()));
  return rest.first(std::min(bytes, rest.size()));
}

}  // namespace allsum::coded
