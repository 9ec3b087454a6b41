"""What the heuristics know of the GPU that will run a kernel."""

from tilec.runtime.machine import Machine, machine_for, typical_machine

__all__ = ["Machine", "machine_for", "typical_machine"]
