"""What the checks of memory accesses need to know about the cluster that makes them."""

from typing import Protocol

from tilec.emulator.simulator.hardware.clocks import Clocks


class ClusterInfo(Protocol):
    number: int
    clocks: Clocks

    def name_warp(self, warp: int) -> str: ...

    def name_line(self, pc: int) -> str: ...
