"""Turns a Graph into a Plan: what is fused, what gets a buffer, and where the commit point lies."""
