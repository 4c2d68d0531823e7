"""Turns a choice into what the gateway is told: the destination, its fallbacks, and headers for the engine."""

from itertools import islice

from extproc.scheduling import response_ids
from extproc.scheduling.pool import Pool
from extproc.scheduling.request import Choice
from extproc.settings import Settings
from extproc.types import OWN_PROXY_HEADER, RANK_HEADER, RETRY_HEADERS, TLS_NAME_HEADER, Endpoint, Route

_PREFILLER_HEADER = "x-prefiller-host-port"
# A session's endpoint may not be the cheapest. It must still have the top score, for a gateway that picks by score.
_MAX_OTHER_SCORE = 0.999


def route_of(choice: Choice, pool: Pool, settings: Settings) -> Route:
    costs = choice.costs
    endpoint = choice.endpoint
    route = Route(
        [endpoint.address],
        cached_tokens=int(sum(choice.overlap.cached[:, endpoint.slot].tolist())),
        expected_tokens=int(sum(choice.overlap.expected[:, endpoint.slot].tolist())),
        tokens=choice.request.prompt.length,
        token_source=choice.request.prompt.source,
    )
    if endpoint.header_rank is not None:
        route.headers[RANK_HEADER] = str(endpoint.header_rank)
    if choice.request.http.creates_response == "":
        route.response_id = response_ids.new_id(endpoint)
    if choice.prefill:
        route.headers[_PREFILLER_HEADER] = choice.prefill.endpoint.address
    if settings.fallback_endpoints:
        route.addresses += [each.address for each in _next_best(choice, pool, settings.fallback_endpoints)]
    if OWN_PROXY_HEADER in choice.request.http.headers:
        # Envoy decides on TLS once for all tries, so a retry must go to an endpoint that is reached in the same way.
        others = _next_best(choice, pool, len(RETRY_HEADERS))
        route.retries = [each.address for each in others if each.spec.tls == endpoint.spec.tls]
        route.headers.update(zip(RETRY_HEADERS, route.retries, strict=False))
        if endpoint.spec.tls:
            route.headers[TLS_NAME_HEADER] = endpoint.spec.server_name
    if settings.emit_endpoint_scores:
        scores = (costs.total[choice.position] / costs.total).clip(max=_MAX_OTHER_SCORE)
        for slot, score in zip(costs.slots.tolist(), scores.tolist(), strict=True):
            address = pool[slot].address
            route.scores[address] = max(score, route.scores.get(address, 0))
        route.scores[endpoint.address] = 1.0
    return route


def _next_best(choice: Choice, pool: Pool, count: int) -> list[Endpoint]:
    """A retry has the first try's headers, so it needs another port that takes the same rank."""
    chosen = choice.endpoint
    in_order = map(pool.__getitem__, choice.costs.slots[choice.costs.total.argsort()].tolist())
    return list(
        islice((each for each in in_order if each is not chosen and each.header_rank == chosen.header_rank), count)
    )
