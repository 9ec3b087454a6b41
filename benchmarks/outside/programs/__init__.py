"""Programs that call other packages as their users do. Each imports its package only when it runs."""

from benchmarks.outside.programs import fla, inductor, liger, vllm
from benchmarks.outside.runner import Program

PROGRAMS = [
    Program(f"{function.__module__.rpartition('.')[2]}_{function.__name__}", package, needs, function)
    for package, needs, functions in (
        ("flash-linear-attention", "fla", fla.PROGRAMS),
        ("torch.compile", "transformers", [inductor.llama]),
        ("torch.compile", "torch", inductor.PROGRAMS),
        ("Liger", "liger_kernel", liger.PROGRAMS),
        ("vLLM", "vllm", vllm.PROGRAMS),
    )
    for function in functions
]
"""Those that take longest come first."""
