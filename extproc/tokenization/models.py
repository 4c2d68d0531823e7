"""The base models of one pool. Each has its own tokenizer, chat template, verification and checks."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass

from extproc.engine_rules import rules_for
from extproc.prompts.apis import Api
from extproc.scheduling.pool import Pool
from extproc.tokenization.media import MediaTokenizer
from extproc.tokenization.remote import RemoteTokenizer
from extproc.tokenization.sources import TokenizerState, TokenSources
from extproc.types import EngineInfo

_MAX_VARIANTS = 3


@dataclass(eq=False)
class Model:
    """Without `remote`, no engine is ever asked for this model's ids."""

    info: EngineInfo  # That of one of its engines. It is empty for the stand-in, before any engine has named a model.
    state: TokenizerState
    sources: TokenSources
    remote: RemoteTokenizer | None = None
    media: MediaTokenizer | None = None
    offer_sample: Callable[[Api, bytes], None] = lambda _api, _body: None
    close: Callable[[], None] = lambda: None


class Models:
    """Builds a `Model` when an engine reports a new one, and closes it when its last engine has gone.

    A pool with no engines keeps its models, so that it can tokenize the requests that wait for it to scale from zero.
    """

    def __init__(self, build: Callable[[EngineInfo], Model]) -> None:
        self._build = build
        self._by_key = {"": build(EngineInfo())}  # The model that most engines run comes first.
        self._by_name: dict[str, list[Model]] = {}

    def __iter__(self) -> Iterator[Model]:
        return iter(self._by_key.values())

    def __len__(self) -> int:
        return len(self._by_key)

    @property
    def commonest(self) -> Model:
        return next(iter(self._by_key.values()))

    def get(self, key: str) -> Model | None:
        return self._by_key.get(key)

    def of(self, info: EngineInfo) -> Model:
        return self._by_key.get(info.model_key) or self.commonest

    def serving(self, name: str | None) -> list[list[Model]]:
        """The models that serve this name, grouped by the ids that they give. Only a rollout makes several groups."""
        models = self._by_name.get(name or "") or self._by_name.get((name or "").rpartition(":")[0])
        groups: dict[object, list[Model]] = {}
        for model in models or [self.commonest]:
            is_trusted = model.state.tokenizer and not model.sources.mismatched_apis
            groups.setdefault(model.state.tokenizer if is_trusted else model, []).append(model)
        return list(groups.values())[:_MAX_VARIANTS]

    def follow(self, pool: Pool) -> None:
        engines: dict[str, list[EngineInfo]] = {}
        for endpoint in pool:
            if endpoint.info.root:
                engines.setdefault(endpoint.info.model_key, []).append(endpoint.info)
        if not engines:
            return
        before = self._by_key
        commonest_first = sorted(engines, key=lambda key: -len(engines[key]))
        self._by_key = {key: before.get(key) or self._build(engines[key][0]) for key in commonest_first}
        for key in before.keys() - engines.keys():
            before[key].close()
        self._by_name = {}
        for key, model in self._by_key.items():
            infos = engines[key]
            model.state.follow(max(info.context or 0 for info in infos) or None, rules_for(infos[0].engine))
            for name in frozenset().union(*(info.names for info in infos)):
                self._by_name.setdefault(name, []).append(model)

    def close(self) -> None:
        for model in self:
            model.close()
