"""Building a model from its config, without reading its weights."""
