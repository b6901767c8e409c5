"""Plans as vectorised, threaded machine code, by way of LLVM."""
