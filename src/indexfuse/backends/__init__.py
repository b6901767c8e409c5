"""Runs Plans on devices."""
