"""Shaders in WGSL, run on Vulkan through wgpu."""
