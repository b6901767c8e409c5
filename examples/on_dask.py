"""Message passing with the edges in chunks, and a lookup in a table that no one worker holds, on a Dask cluster.

python examples/on_dask.py
"""

import dask.array as da
import numpy as np
from dask import delayed
from dask.distributed import Client, LocalCluster

import indexfuse as ix

NODES, EDGES, FEATURES, EDGE_CHUNK = 2000, 200_000, 32, 25_000
SHARDS, SHARD_ROWS = 8, 10_000


@ix.jit
def aggregate(x, src, dst, w):
    out = np.zeros_like(x)  # Dask may run a task again, so it writes to none of its arguments
    np.add.at(out, dst, x[src] * w[:, None])
    return out


def message_passing(x, src, dst, w):
    """`src`, `dst` and `w` are Dask arrays with the same chunks."""
    shared, chunks = delayed(x), zip(src.to_delayed(), dst.to_delayed(), w.to_delayed(), strict=True)
    parts = [da.from_delayed(delayed(aggregate)(shared, *chunk), x.shape, x.dtype) for chunk in chunks]
    return da.stack(parts).sum(axis=0)


@ix.jit
def rows_in_shard(shard, first_row, ids):
    is_here = (first_row <= ids) & (ids < first_row + len(shard))
    return np.flatnonzero(is_here), shard[ids[is_here] - first_row]


@ix.jit
def in_order(parts, count):
    out = np.empty((count, parts[0][1].shape[1]), parts[0][1].dtype)
    for positions, rows in parts:
        out[positions] = rows
    return out


def embedding(table, ids):
    """`table` is a Dask array in chunks of whole rows. Only the rows that are asked for leave their workers."""
    if ids.size and not 0 <= ids.min() <= ids.max() < len(table):  # no one shard could tell
        raise IndexError(f"An id is out of bounds for a table of {len(table)} rows")
    shared, first_rows = delayed(ids.ravel()), np.cumsum((0, *table.chunks[0][:-1]))
    parts = [delayed(rows_in_shard)(*shard, shared) for shard in zip(table.to_delayed().flat, first_rows, strict=True)]
    return delayed(in_order)(parts, ids.size).reshape(*ids.shape, table.shape[1])


def load_shard(number):
    """Stands for reading a file. Dask calls it again if the shard's worker is lost."""
    return np.random.default_rng(number).standard_normal((SHARD_ROWS, FEATURES), np.float32)


def example_data():
    rng = np.random.default_rng(0)
    x, w = rng.standard_normal((NODES, FEATURES)), rng.random(EDGES)
    shards = [da.from_delayed(delayed(load_shard)(k), (SHARD_ROWS, FEATURES), np.float32) for k in range(SHARDS)]
    ids = rng.integers(SHARDS * SHARD_ROWS, size=(16, 512))
    return (x, *rng.integers(NODES, size=(2, EDGES)), w), da.concatenate(shards), ids


def local_cluster():
    """Each worker runs one task at a time, and indexfuse's own threads share that task."""
    return LocalCluster(n_workers=2, threads_per_worker=1, host="127.0.0.1", dashboard_address=None)


def main():
    (x, *edges), table, ids = example_data()
    with local_cluster() as cluster, Client(cluster):
        sums = message_passing(x, *[da.from_array(array, EDGE_CHUNK) for array in edges]).compute()
        table = table.persist()
        rows = embedding(table, ids).compute()
    np.testing.assert_allclose(sums, aggregate(x, *edges), atol=1e-12)  # the chunks are added in another order
    np.testing.assert_array_equal(rows, np.concatenate(list(map(load_shard, range(SHARDS))))[ids])
    print("Two workers give the same results as one process")


if __name__ == "__main__":
    main()
