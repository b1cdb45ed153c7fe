"""Options for models that a host shards, since the host's own calls cannot carry them."""

import os

ENVIRONMENT = "FSDPFIX_RESIDENT"

chosen: dict[str, bool | int | str] = {}  # the arguments of `patch`


def resident() -> bool | int | str:
    return chosen.get("resident", os.environ.get(ENVIRONMENT, False))
