// Feeds arbitrary bytes to a rank, as if from an authenticated peer, while it is in the middle of
// an all-reduce, a send and two receives and can relay. Run it with `make fuzz`.
#include <sys/socket.h>
#include <unistd.h>

#include <array>

#include "engine/dispatcher.h"

namespace {

using namespace allsum;

constexpr std::uint64_t kGroup = 1;
constexpr Hop kPeer = 1 << 8, kOther = 2 << 8;

// A whole transport: it reads what the fuzzer puts in `input`, and drops what is written.
class ScriptedConnection final : public Connection {
 public:
  explicit ScriptedConnection(Bytes& input)
      : Connection(Fd(::dup(Waker().fd())), {.buffers_input = true}), input_(input) {}

  bool has_input() const override { return !input_.empty(); }

  IoResult read(std::span<const iovec> parts) override {
    IoResult moved;
    for (const iovec& part : parts) {
      const std::size_t bytes = std::min(part.iov_len, input_.size());
      std::copy_n(input_.data(), bytes, static_cast<std::byte*>(part.iov_base));
      input_ = input_.subspan(bytes);
      moved.bytes += bytes;
    }
    return moved;
  }

  IoResult write(std::span<const iovec> parts) override {
    IoResult moved;
    for (const iovec& part : parts) {
      const std::string copy(static_cast<const char*>(part.iov_base), part.iov_len);
      moved.bytes += copy.size();  // The copy lets the sanitizer see a payload that was freed.
    }
    return moved;
  }

 private:
  Bytes& input_;
};

std::shared_ptr<Call> make_call(Collective collective, std::vector<std::byte>& memory) {
  auto call = std::make_shared<Call>();
  call->signature = {collective, DType::kInt32};
  call->peer = 1;
  call->timeout = std::chrono::seconds(1);
  auto [inputs, outputs] = part_counts(collective, true, 3);
  call->inputs.assign(inputs, View(memory.data(), memory.size()));
  call->outputs.assign(outputs, View(memory.data(), memory.size()));
  call->prepare(0, 3);
  return call;
}

// Two trees: this rank is the root of one, and in the middle of the other.
Writer program(InlineMode mode) {
  const std::uint64_t half = Program::kWhole / 2;
  const std::array<Rank, 1> peer = {1}, to_peer = {kPeer}, to_other = {kOther};
  Writer out;
  out.word(static_cast<int>(mode)).word(1).word(64).word(0).word(1).word(2);
  out.word(1).word(1).word(0).word(half).numbers(peer).word(0).word(0).word(0).word(0);
  out.word(1).numbers(to_peer).word(0).word(0);
  out.word(1).word(1).word(half).word(2 * half).numbers(peer).word(0);
  out.word(1).numbers(to_other).word(0).word(0).word(0).word(2);
  out.word(1).numbers(to_other).word(1).word(0);
  return out;
}

// Random headers would almost never name a live call, so most are bent towards one.
void bend(std::vector<std::byte>& stream, std::uint32_t key, std::uint32_t call_check,
          std::uint32_t message_check) {
  for (std::size_t at = 0; at + sizeof(Header) <= stream.size();) {
    Header header;
    std::memcpy(&header, &stream[at], sizeof header);
    if (header.priority % 8 != 7) {
      header.kind = Kind(static_cast<int>(header.kind) % (static_cast<int>(Kind::kProposal) + 1));
      header.hops = header.hops % 16 == 15;
      header.length %= 512;
      header.source %= 3;
      const bool coalesced = header.stream % 16 == 15;
      header.stream = coalesced ? UINT32_MAX : header.stream % 8;
      if (header.kind == Kind::kProgram) header.stream = key;
      header.group = kGroup + (header.group % 16 == 15);
      header.call %= 3;
      header.offset %= 512;
      header.signature_hash = header.flags & kMessage ? message_check : call_check;
      std::memcpy(&stream[at], &header, sizeof header);
    }
    at += sizeof header + header.hops * sizeof(Hop) + header.length;
  }
}

}  // namespace

extern "C" int LLVMFuzzerTestOneInput(const std::uint8_t* data, std::size_t size) {
  if (size == 0) return 0;
  std::vector<std::byte> summed(512), sent(128), first(128), second(128);
  Dispatcher core(0, 3, 256);
  Bytes input;
  core.context.router.add_lane({kPeer, 0, 1024, 1024}, std::make_unique<ScriptedConnection>(input));
  int pair[2];
  if (::socketpair(AF_UNIX, SOCK_STREAM, 0, pair) != 0) std::abort();
  const Fd far_end(pair[1]);
  core.context.router.add_lane({kOther, 0, 1024, 1024}, make_connection("socket", {Fd(pair[0])}));
  core.set_routes({{}, {kPeer}, {kOther}}, true);
  const CheckSchedule pattern{{{{{kPeer}}, {0, 1}, true}}};
  auto group = core.open({kGroup, {0, 1, 2}, {0, 1, 2}, {}, pattern});
  const auto sum = make_call(Collective::kAllReduce, summed);
  const InlineMode mode = data[0] & 1 ? InlineMode::kReduced : InlineMode::kNone;
  if (data[0] & 2) group->hand_out(0, program_key(*sum), program(mode).bytes());
  const auto message = make_call(Collective::kSend, sent);
  for (const auto& call :
       {sum, message, make_call(Collective::kRecv, first), make_call(Collective::kRecv, second)}) {
    group->submit(call);
  }
  core.enlist(*group);

  const auto* bytes = reinterpret_cast<const std::byte*>(data);
  std::vector<std::byte> stream(bytes + 1, bytes + size);
  bend(stream, program_key(*sum), sum->signature.hash(), message->signature.hash());
  auto settle = [&] {
    while (core.advance(true)) continue;
  };
  const std::size_t piece = 16u << (data[0] >> 2 & 7);
  for (std::size_t at = 0; at < stream.size(); at += piece) {
    settle();
    input = Bytes(stream).subspan(at, std::min(piece, stream.size() - at));
  }
  settle();
  for (int seconds = 0; seconds < data[0] >> 5; ++seconds) {
    core.tick(Clock::now() + std::chrono::seconds(seconds));
    settle();
  }
  core.shut_down();
  return 0;
}
