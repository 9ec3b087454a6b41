"""FlexAttention on tilec's own kernels, whose backward takes five dots where Inductor's template takes seven."""
