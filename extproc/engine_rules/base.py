"""The questions that each kind of engine answers in its own way."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

from extproc.types import Prompt

Json = dict[str, Any]


@dataclass(frozen=True, slots=True)
class Target:
    """What an engine makes of the names in a request."""

    adapter: str | None  # It is None for the base model.
    salt: str | None
    exact: bool = True  # It is False if the engine separates its cache by something that its events do not show.


class EngineRules(ABC):
    """The rules of one kind of engine. They have no state."""

    name: str
    metric_prefix: str  # A regular expression.
    metrics: Mapping[str, str]  # For each metric that we read, its name without the prefix, and the name that we use.
    rank_label: str  # The label that tells the series of data-parallel ranks apart.
    repeats_gauges: bool  # Whether several series of one rank repeat a gauge's value, and do not add up.
    serves_any_name: bool  # Whether it answers for a model that it does not list.

    @abstractmethod
    def target(self, prompt: Prompt, is_base_model: Callable[[str], bool]) -> Target: ...

    @abstractmethod
    def tools(self, body: Json) -> list[Json] | None:
        """The tools of a chat request, as the engine passes them to the chat template."""

    def ignores_template(self, model: str) -> bool:
        """Whether it serves this model's chats with code of its own, while /tokenize still uses the chat template."""
        return False
