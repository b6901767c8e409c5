"""The docs, the example, the command line and the package, as a user meets them."""

import doctest
import os
import re
import runpy
import shutil
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest

import indexfuse as ix
from indexfuse.api import operations
from indexfuse.libraries.torch import decompositions, operators  # noqa: F401 (they fill the table)
from indexfuse.libraries.torch.table import OPERATORS
from indexfuse.trace.protocols import IMPLEMENTATIONS

ROOT = Path(__file__).parents[2]


def output_of(*command, **options):
    return subprocess.run(command, check=True, stdout=subprocess.PIPE, text=True, **options).stdout


@pytest.mark.parametrize("page", [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))], ids=lambda page: page.name)
def test_docs(page, request, tmp_path):
    if page.name == "vulkan.md":
        request.getfixturevalue("vulkan")
    text = page.read_text()
    for number, block in enumerate(re.findall(r"```python\n(.*?)```", text, re.S)):
        (script := tmp_path / f"block{number}.py").write_text(block)  # a loop compiles only from a source file
        runpy.run_path(str(script))
    assert not doctest.testfile(str(page), module_relative=False, optionflags=doctest.ELLIPSIS).failed
    assert all((page.parent / link).exists() for link in re.findall(r"\]\((?!http)([^)#]+)", text))


def test_docstrings():
    functions = [
        ix.jit,
        ix.asarray,
        ix.grad,
        ix.vjp,
        *[getattr(operations, name).__wrapped__ for name in ("index_select", "embedding", "div")],
    ]
    runner = doctest.DocTestRunner()
    for function in functions:
        runner.run(
            doctest.DocTestParser().get_doctest(
                function.__doc__,
                vars(operations) | {name: getattr(ix, name) for name in ("asarray", "grad", "vjp")},
                "",
                "",
                0,
            )
        )
    assert runner.tries >= 5 and not runner.failures


def test_the_docs_list_exactly_what_is_supported():
    ours, numpys = (ROOT / "docs/functions.md").read_text().split("## NumPy")
    listed = re.findall(r"`([\w.]+)`", "".join(re.findall(r"^\|.*", numpys, re.M)))
    assert {eval(f"np.{name}", {"np": np}) for name in listed} == set(filter(callable, IMPLEMENTATIONS))
    assert all(f"`{name}" in ours for name in ix.__all__)


def test_the_docs_list_exactly_the_supported_operators():
    table = (ROOT / "docs/pytorch.md").read_text().split("| Kind | Operators |")[1].split("\n\n")[0]
    assert set(re.findall(r"`(\w+)`", table)) == {name for name in OPERATORS if re.fullmatch(r"[a-z]\w*(?<!_)", name)}


def test_torch_is_imported_only_when_it_is_used():
    code = "import sys, numpy, indexfuse as ix; ix.grad(numpy.sum)(numpy.ones(2)); print('torch' in sys.modules)"
    assert output_of(sys.executable, "-c", code) == "False\n"


def test_the_example_matches_numpy_on_real_weights():
    assert "bit for bit" in output_of(sys.executable, ROOT / "examples/gpt2_embedding.py")


def test_the_graph_network_trains_to_the_same_loss():
    assert "the same loss" in output_of(sys.executable, ROOT / "examples/train_graph_network.py")


@pytest.mark.parametrize("name", ["warp_photograph", "graph_attention"])
def test_the_examples_of_whole_programs(name, tmp_path):
    assert "as NumPy" in output_of(sys.executable, ROOT / f"examples/{name}.py", cwd=tmp_path)


def test_a_wheel_built_from_the_sdist_runs_the_demo(tmp_path):
    source = tmp_path / "source"
    shutil.copytree(ROOT, source, ignore=shutil.ignore_patterns(".*", "build", "*.so", "*.egg-info", "__pycache__"))
    output_of(sys.executable, "-m", "build", "--outdir", tmp_path, source)
    [wheel] = tmp_path.glob("*.whl")
    output_of(sys.executable, "-m", "pip", "install", "--no-deps", "--target", tmp_path / "site", wheel)
    options = {"cwd": tmp_path, "env": os.environ | {"PYTHONPATH": str(tmp_path / "site")}}
    assert str(tmp_path) in output_of(sys.executable, "-c", "import indexfuse; print(indexfuse.__file__)", **options)
    assert output_of(tmp_path / "site/bin/indexfuse", "demo", **options).count("same result") == 4
    output_of(sys.executable, ROOT / "examples/export_model.py", tmp_path / "model", **options)  # needs the C sources
