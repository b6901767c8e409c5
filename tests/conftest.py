"""The `device` fixture runs a test with `ix.jit` on the CPU, on Vulkan, and on Vulkan held to WebGPU's defaults."""

import os
from functools import cache, partial

import compare
import pytest

import indexfuse as ix
from indexfuse.backends.gpu.device import Limits
from indexfuse.backends.vulkan import device as vulkan_device


@pytest.fixture(scope="session", autouse=True)
def _own_cache(tmp_path_factory):
    os.environ["INDEXFUSE_CACHE_DIR"] = str(tmp_path_factory.mktemp("cache"))


@cache
def _held_to(limits):
    return vulkan_device.VulkanDevice(limits)


@pytest.fixture
def vulkan(monkeypatch):
    """Gives a function that holds the device to lower limits."""
    if "vulkan" not in ix.devices():
        (pytest.fail if os.environ.get("CI") else pytest.skip)("needs a Vulkan driver, such as mesa-vulkan-drivers")

    def hold(**limits):
        monkeypatch.setattr(vulkan_device, "default_device", partial(_held_to, Limits(**limits)))
        monkeypatch.setattr(compare, "MAY_LACK_FLOAT64", True)

    return hold


@pytest.fixture(params=["cpu", "vulkan", "webgpu_defaults"])
def device(request, monkeypatch):
    if request.param == "cpu":
        return "cpu"
    hold = request.getfixturevalue("vulkan")
    if request.param == "webgpu_defaults":
        hold()
    monkeypatch.setattr(ix, "jit", partial(ix.jit, device="vulkan"))
    return "vulkan"


@pytest.hookimpl(wrapper=True)
def pytest_runtest_call(item):
    try:
        return (yield)
    except ix.DeviceError as error:
        if compare.is_excused(error):
            pytest.skip("needs float64 arithmetic")
        raise
