"""Weights in and out of a sharded model. Each folder serves one kind of call."""
