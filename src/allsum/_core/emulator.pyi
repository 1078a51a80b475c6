class DelayOptions:
    def __init__(
        self,
        latency: float,
        loss: float,
        duplicate: float,
        reorder: float,
        hold: float,
        seed: int,
        spare_tcp: bool,
    ) -> None: ...

class DelayLine:
    def __init__(self) -> None: ...
    def join(self, near: int, far: int, outward: DelayOptions, back: DelayOptions, /) -> None: ...
    def start(self) -> None: ...
    def overflowed(self) -> int: ...
