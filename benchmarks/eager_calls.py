"""Times small eager operations of ix.Array on the CPU, beside PyTorch's.

pip install torch==2.13.0; python benchmarks/eager_calls.py
"""

import numpy as np
import torch
from timing import seconds_per_call, show_time

import indexfuse as ix

EXPRESSIONS = ["a[3]", "a[1:5, ::2]", "a[i]", "a[i, 2]", "a + a"]


def main():
    x, index = np.ones((10, 9), np.float32), np.array([3, 1, 4, 1])
    print("| Expression | PyTorch | indexfuse |\n|---|--:|--:|")
    for expression in EXPRESSIONS:
        function = eval(f"lambda a, i: {expression}")
        contenders = [(function, (convert(x), convert(index))) for convert in (torch.from_numpy, ix.asarray)]
        np.testing.assert_array_equal(*[function(*args).numpy() for _, args in contenders])
        print(f"| `{expression}` | {' | '.join(map(show_time, seconds_per_call(*contenders)))} |")


if __name__ == "__main__":
    main()
