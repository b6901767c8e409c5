"""Embeds a text with distilgpt2's token and position tables, through NumPy and through indexfuse.

python examples/gpt2_embedding.py [TEXT_FILE]

It needs the `examples` extra, and downloads the model (350 MB) from Hugging Face on its first run.
"""

import argparse
import timeit
from pathlib import Path
from pydoc_data.topics import topics

import numpy as np
from huggingface_hub import hf_hub_download
from safetensors import safe_open
from tokenizers import Tokenizer

import indexfuse as ix

MODEL = "distilbert/distilgpt2"


def embed(tokens, positions, ids):
    return tokens[ids] + positions[: ids.shape[1]]


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("file", nargs="?", type=Path, help="UTF-8 text; by default a chapter of Python's reference")
    file = parser.parse_args().file
    text = file.read_text(encoding="utf-8") if file else topics["types"]

    with safe_open(hf_hub_download(MODEL, "model.safetensors"), "numpy") as weights:
        tokens, positions = (weights.get_tensor(f"transformer.{name}.weight") for name in ("wte", "wpe"))
    ids = np.array(Tokenizer.from_file(hf_hub_download(MODEL, "tokenizer.json")).encode(text).ids, np.int64)
    length = max(min(len(ids), len(positions)), 1)
    ids = ids[: len(ids) // length * length].reshape(-1, length)  # as many whole contexts as the text fills

    fused = ix.jit(embed)
    if fused(tokens, positions, ids).tobytes() != embed(tokens, positions, ids).tobytes():
        raise SystemExit("The results differ.")
    print(f"{ids.shape[0]} x {ids.shape[1]} tokens, table {tokens.shape}: the same as NumPy, bit for bit")
    for name, function in (("NumPy", embed), ("indexfuse", fused)):
        seconds = min(timeit.repeat(lambda f=function: f(tokens, positions, ids), number=5, repeat=7)) / 5
        print(f"{name:10}{seconds * 1e3:7.2f} ms")


if __name__ == "__main__":
    main()
