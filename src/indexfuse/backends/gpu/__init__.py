"""What GPUs share: strategies for scatters and reductions, thread mapping, the printer and the plan runner."""
