class Link:
    """A connection that only the engine drives. Messages of one peer and tag keep their order."""

    def describe_failure(self) -> str: ...
    def close(self) -> None: ...

class LoopbackLink(Link):
    """To the rank itself."""
