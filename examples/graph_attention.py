"""Finds whom each character of Les Misérables attends to: a softmax over each node's edges, then a weighted sum.

python examples/graph_attention.py

The graph is Donald Knuth's, of characters who appear together, as NetworkX ships it.
"""

import timeit

import networkx
import numpy as np

import indexfuse as ix


def attend(h, score_src, score_dst, src, dst):
    n = h.shape[0]
    e = score_src[src] + score_dst[dst]
    e = np.where(e > 0, e, 0.2 * e)
    top = np.full(n, -np.inf, h.dtype)
    np.maximum.at(top, dst, e)
    w = np.exp(e - top[dst])
    total = np.zeros(n, h.dtype)
    np.add.at(total, dst, w)
    out = np.zeros_like(h)
    np.add.at(out, dst, h[src] * (w / total[dst])[:, None])
    return out


def main():
    graph = networkx.les_miserables_graph()
    names = list(graph)
    src, dst = networkx.to_numpy_array(graph).nonzero()
    importance = np.log(np.bincount(src)).astype(np.float32)
    # With one feature for each character, the result is the attention itself.
    args = (np.eye(len(names), dtype=np.float32), importance, -importance, src, dst)

    fused = ix.jit(attend)
    attention = fused(*args)
    np.testing.assert_allclose(attention, attend(*args), rtol=1e-5)
    print(f"{len(names)} characters, {len(src)} edges: the same as NumPy")
    for node in np.argsort(-importance)[:5]:
        print(f"{names[node]} attends most to {names[attention[node].argmax()]}: {attention[node].max():.0%}")
    for name, function in (("NumPy", attend), ("indexfuse", fused)):
        print(f"{name:10}{min(timeit.repeat(lambda f=function: f(*args), number=1, repeat=50)) * 1e6:7.0f} µs")


if __name__ == "__main__":
    main()
