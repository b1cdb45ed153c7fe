"""The checks themselves. Each takes the device, and returns a line for the report or raises."""
