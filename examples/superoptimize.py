"""A LoRA layer behind a norm, fused by search. It needs the extra: pip install 'tilec[superopt]'."""

import numpy as np

from tilec import superopt


def adapted_layer(x, w, down, up):
    normalised = superopt.rms_norm(x)
    return normalised @ w + normalised @ down @ up


def random_arrays(rows, width, rank):
    rng = np.random.default_rng(0)
    shapes = (rows, width), (width, width), (width, rank), (rank, width)
    return [(rng.standard_normal(shape) / np.sqrt(shape[0])).astype(np.float16) for shape in shapes]


def error_against_numpy(fused, arrays):
    exact = adapted_layer(*(array.astype(np.float64) for array in arrays))
    return np.linalg.norm(fused(*arrays) - exact) / np.linalg.norm(exact)


if __name__ == "__main__":
    examples = random_arrays(8, 512, 16)
    fused = superopt.optimize(adapted_layer, *examples)
    print(fused.source, fused.report(), sep="\n")
    print(f"\nrelative error: {error_against_numpy(fused, examples):.1e}")
    print(f"at other shapes, with no new search: {error_against_numpy(fused, random_arrays(21, 200, 4)):.1e}")
