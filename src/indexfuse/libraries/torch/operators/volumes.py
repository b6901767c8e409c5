"""`grid_sample` of a volume, for which PyTorch has no decomposition."""

import math
from itertools import product

import numpy as np

from indexfuse.libraries.numpy.elementwise import where
from indexfuse.libraries.torch.dtypes import cast, widened
from indexfuse.libraries.torch.table import operator
from indexfuse.trace.array import NumpyDType, TracedArray
from indexfuse.trace.broadcasting import ensure_equal
from indexfuse.trace.conversion import integer_value
from indexfuse.trace.protocols import call

_BILINEAR, _NEAREST, _BICUBIC = range(3)
_ZEROS, _REFLECTION = 0, 2


def sampling_dtype(dtype: NumpyDType, mode: int) -> NumpyDType:
    """The gradient by the grid is a difference of neighbours times a size, which float32 rounds too coarsely."""
    is_coarse = mode == _BICUBIC or (dtype == np.float32 and mode != _NEAREST)
    return np.dtype(np.float64) if is_coarse else widened(dtype)


def _position(coord: TracedArray, size: int, padding: int, align_corners: bool) -> TracedArray:
    """A coordinate from -1 to 1, in voxels."""
    place = (coord + 1) / 2 * (size - 1) if align_corners else ((coord + 1) * size - 1) / 2
    if padding == _REFLECTION:
        low, span = (0, call(np.maximum, cast(size - 1, place.dtype), 1)) if align_corners else (-0.5, size)
        distance = abs(place - low)
        rest = call(np.fmod, distance, span)
        place = where(call(np.floor, distance / span) % 2 == 0, rest, span - rest) + low
    return place if padding == _ZEROS else where(place <= 0, 0, where(place >= size - 1, size - 1, place))


@operator("grid_sampler_3d")
def grid_sampler_3d(
    input: TracedArray, grid: TracedArray, interpolation_mode: int, padding_mode: int, align_corners: bool
) -> TracedArray:
    if (input.ndim, grid.ndim) != (5, 5) or input.dtype != grid.dtype or interpolation_mode == _BICUBIC:
        raise RuntimeError("A volume and its grid must have five axes and one dtype, and the mode cannot be bicubic")
    ensure_equal(input.sizes[0], grid.sizes[0], RuntimeError, "There are {0} volumes, but {1} grids")
    ensure_equal(grid.sizes[-1], integer_value(3), RuntimeError, "The grid's last axis has size {0}, not {1}")
    dtype = sampling_dtype(input.dtype, interpolation_mode)
    choices = []  # for each axis of the volume: the voxels that count, each with its weight
    for axis, size in enumerate(input.shape[2:]):
        place = _position(cast(grid, dtype)[..., 2 - axis], size, padding_mode, align_corners)
        low = call(np.floor if interpolation_mode == _BILINEAR else np.rint, place)
        pairs = (
            [(low, low + 1 - place), (low + 1, place - low)]
            if interpolation_mode == _BILINEAR
            else [(low, low * 0 + 1)]
        )
        choices.append([((voxel >= 0) & (voxel < size), voxel, weight) for voxel, weight in pairs])
    batch, voxels = call(np.arange, input.shape[0])[:, None, None, None], call(np.moveaxis, cast(input, dtype), 1, -1)
    terms = []
    for corner in product(*choices):
        is_inside = corner[0][0] & corner[1][0] & corner[2][0]
        values = voxels[(batch, *[where(inside, voxel, 0).astype(np.int64) for inside, voxel, _ in corner])]
        weight = math.prod([weight for *_, weight in corner[1:]], start=corner[0][2])
        terms.append(where(is_inside[..., None], values * weight[..., None], 0))
    return cast(call(np.moveaxis, sum(terms[1:], terms[0]), -1, 1), input.dtype).copy()
