"""The rows of the Vulkan benchmark in Taichi. Each takes its result first, already allocated, and checks no index."""

import taichi as ti

Array = ti.types.ndarray()


def _select(axis):
    @ti.kernel
    def select(out: Array, x: Array, index: Array):
        for at in ti.grouped(out):
            source = at
            source[axis] = index[at[axis]]
            out[at] = x[source]

    return select


@ti.kernel
def embedding(out: Array, table: Array, ids: Array):
    for b, t, d in out:
        out[b, t, d] = table[ids[b, t], d]


@ti.kernel
def token_embedding(out: Array, tokens: Array, positions: Array, ids: Array):
    for b, t, d in out:
        out[b, t, d] = tokens[ids[b, t], d] + positions[t, d]


@ti.kernel
def embedding_bag(out: Array, table: Array, ids: Array, weights: Array):
    for b, d in out:
        total = 0.0
        for k in range(ids.shape[1]):
            total += table[ids[b, k], d] * weights[b, k]
        out[b, d] = total


@ti.kernel
def edge_scores(out: Array, x: Array, src: Array, dst: Array):
    for e in out:
        a, b, total = src[e], dst[e], 0.0
        for d in range(x.shape[1]):
            total += x[a, d] * x[b, d]
        out[e] = total


@ti.kernel
def message_passing(out: Array, x: Array, src: Array, dst: Array, w: Array):
    for e, d in ti.ndrange(src.shape[0], x.shape[1]):
        out[dst[e], d] += x[src[e], d] * w[e]


@ti.kernel
def bilinear_sample(out: Array, image: Array, y: Array, x: Array):
    for i, j in out:
        y0, x0 = int(y[i, j]), int(x[i, j])
        dy, dx = y[i, j] - y0, x[i, j] - x0
        top = image[y0, x0] * (1 - dx) + image[y0, x0 + 1] * dx
        bottom = image[y0 + 1, x0] * (1 - dx) + image[y0 + 1, x0 + 1] * dx
        out[i, j] = top * (1 - dy) + bottom * dy


@ti.kernel
def stencil(out: Array, u: Array):
    for i, j in out:
        out[i, j] = 0.25 * (u[i, j + 1] + u[i + 2, j + 1] + u[i + 1, j] + u[i + 1, j + 2])


@ti.kernel
def channel_affine(out: Array, x: Array, scale: Array, shift: Array):
    for n, c, h, w in out:
        out[n, c, h, w] = x[n, c, h, w] * scale[c] + shift[c]


@ti.kernel
def normalize_pixels(out: Array, image: Array, mean: Array, std: Array):
    for i, j, c in out:
        out[i, j, c] = (image[i, j, c] - mean[c]) / std[c]


KERNELS = {f"index_select_{axis}": _select(axis) for axis in range(4)} | {
    kernel.__name__: kernel
    for kernel in (
        *(embedding, token_embedding, embedding_bag, edge_scores, message_passing),
        *(bilinear_sample, stencil, channel_affine, normalize_pixels),
    )
}
