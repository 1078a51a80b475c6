"""Feeds arbitrary bytes to both ends of the handshake. Run it with `make fuzz`."""

import sys

import atheris

with atheris.instrument_imports(include=["allsum.runtime.transport.handshake"]):
    from allsum.runtime.transport import handshake

SECRET = b"the job's secret"
GREETING = handshake.greet()
HELLO = handshake.Hello(3, 1, 2)
GENUINE, _ = handshake.answer(SECRET, GREETING, HELLO)


def try_one(data):
    """Only the genuine answer is admitted, and anything else is refused in the one way."""
    altered = bytes(a ^ b for a, b in zip(GENUINE, data.ljust(len(GENUINE), b"\0"), strict=False))
    for reply in (data, altered, GENUINE[: len(data)], GENUINE + data):
        try:
            hello, _ = handshake.admit(SECRET, GREETING, reply)
        except handshake.AuthError:
            assert reply != GENUINE
        else:
            assert (reply, hello) == (GENUINE, HELLO)
    try:
        reply, expected = handshake.answer(b"another secret", data, HELLO)
    except handshake.AuthError:
        return
    assert len(reply) == handshake.ANSWER_BYTES
    try:
        handshake.admit(SECRET, data, reply)
    except handshake.AuthError:
        return
    raise AssertionError(f"admitted with another secret: {expected}")


atheris.Setup(sys.argv, try_one)
atheris.Fuzz()
