"""Builds the router's `Model`, which loads and verifies its own tokenizer. A worker's only follows that one."""

from collections.abc import Callable
from dataclasses import dataclass

from extproc.telemetry.checks import Checks, ScopedChecks
from extproc.telemetry.metrics import Metrics
from extproc.telemetry.tasks import keep_running
from extproc.tokenization.flags import TokenizerFlags
from extproc.tokenization.loader import TokenizerLoader
from extproc.tokenization.media import MediaTokenizer
from extproc.tokenization.models import Model
from extproc.tokenization.remote import RemoteTokenizer
from extproc.tokenization.sources import TokenizerState, TokenSources
from extproc.tokenization.store import TokenizerStore
from extproc.tokenization.verifier import Verifier
from extproc.types import EngineInfo


@dataclass(frozen=True, slots=True)
class ModelBuilder:
    flags: TokenizerFlags
    store: TokenizerStore
    remote_for: Callable[[str], RemoteTokenizer]  # This takes a model's key.
    metrics: Metrics
    checks: Checks

    def build(self, info: EngineInfo) -> Model:
        checks = ScopedChecks(self.checks, info.label)
        checks.report("tokenizer", None)
        state = TokenizerState()
        sources = TokenSources(state, self.metrics, checks)
        remote = self.remote_for(info.model_key)
        loader = TokenizerLoader(info, state, self.flags, self.store, checks)
        verifier = Verifier(state, sources, remote, self.store, self.metrics, checks)
        tasks = [keep_running(loader.run, "tokenizer"), keep_running(verifier.run, "verifier")]

        def close() -> None:
            for task in tasks:
                task.cancel()
            checks.close()
            state.use(None, None)

        return Model(info, state, sources, remote, MediaTokenizer(remote, checks), verifier.offer, close)
