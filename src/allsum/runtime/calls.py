"""The one way to submit a collective or a message to the core.

Describe it as a `Call`, whose fields `_core/__init__.pyi` explains, and give that to a group:

    group.native.run(Call("all_reduce", x, x, op="max", label="step 3"))
    pending = group.native.start(Call("recv", None, x, peer=2, tag=7))

A failed group keeps its first `Fault`. `group.native.abort(fault)` fails another with the same.
"""

from allsum._core import Call, Fault, PendingCall

__all__ = ["Call", "Fault", "PendingCall"]
