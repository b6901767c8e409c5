"""Exports a small model to a folder named `model`, for `run_model.c` to call.

python examples/export_model.py build/model [TARGET]
cc -Ibuild/model examples/run_model.c -Lbuild/model -lmodel -Wl,-rpath,build/model -o build/run_model
build/run_model
"""

import sys

import numpy as np

import indexfuse as ix

TABLE = np.arange(1000 * 64, dtype=np.float32).reshape(1000, 64)  # captured, so it goes into the library

BATCH, LENGTH, WIDTH = ix.Dim("batch", 1, 64), ix.Dim("length", 0, 512), ix.Dim("width", 1, 64)
SPECS = [ix.Spec((BATCH, LENGTH), "int64"), ix.Spec((WIDTH,), "int32"), int, ix.Spec((WIDTH,), "float32")]


def model(ids, columns, start, scale):
    picked = ix.index_select(ix.embedding(TABLE, ids), 2, columns)
    return picked[:, start:] * scale


if __name__ == "__main__":
    ix.export(model, *SPECS, path=sys.argv[1], target=sys.argv[2] if sys.argv[2:] else None)
