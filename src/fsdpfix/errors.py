"""The one exception that fsdpfix raises."""


class FsdpFixError(RuntimeError):
    """A refusal. The message names the parameter or module, the cause and the remedy."""
