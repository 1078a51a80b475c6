// SipHash-2-4, from Aumasson and Bernstein, "SipHash: a fast short-input PRF".
#pragma once

#include <array>
#include <bit>
#include <cstdint>
#include <cstring>

#include "base/serial.h"

namespace allsum::coded {

using Key = std::array<std::uint64_t, 2>;

inline std::uint64_t siphash(const Key& key, Bytes message) {
  std::uint64_t a = key[0] ^ 0x736f6d6570736575, b = key[1] ^ 0x646f72616e646f6d;
  std::uint64_t c = key[0] ^ 0x6c7967656e657261, d = key[1] ^ 0x7465646279746573;
  auto round = [&] {
    a += b, c += d;
    b = std::rotl(b, 13) ^ a, d = std::rotl(d, 16) ^ c;
    a = std::rotl(a, 32) + d, c += b;
    b = std::rotl(b, 17) ^ c, d = std::rotl(d, 21) ^ a;
    c = std::rotl(c, 32);
  };
  auto absorb = [&](std::uint64_t word) {
    d ^= word;
    round(), round();
    a ^= word;
  };
  const std::size_t whole = message.size() / 8 * 8;
  for (std::size_t at = 0; at < whole; at += 8) {
    std::uint64_t word;
    std::memcpy(&word, message.data() + at, sizeof word);
    absorb(word);
  }
  std::uint64_t last = std::uint64_t{message.size()} << 56;
  for (std::size_t at = whole; at < message.size(); ++at) {
    last |= std::to_integer<std::uint64_t>(message[at]) << 8 * (at - whole);
  }
  absorb(last);
  c ^= 0xff;
  round(), round(), round(), round();
  return a ^ b ^ c ^ d;
}

}  // namespace allsum::coded
