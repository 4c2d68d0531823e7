"""What can go wrong between a model's files and a prompt's ids."""


class LoadError(Exception):
    """A tokenizer or a chat template cannot be loaded. The message says why and what to do."""


class TokenizeError(Exception):
    """A request body gives no token ids. `reason` is one of a few fixed words, and no message quotes the prompt."""

    def __init__(self, reason: str, message: str) -> None:
        super().__init__(message)
        self.reason = reason


def invalid(message: str) -> TokenizeError:
    """For a body that an engine would refuse as well."""
    return TokenizeError("invalid-body", message)
