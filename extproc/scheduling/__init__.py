"""The steps that decide where and when a request goes. `picker.py` calls them in order. Nothing here does I/O.

- `pool`: the endpoints, and the models that they serve.
- `request`: a tokenized request, and the choice that is made for it.
- `policies`: priorities, tenants and model rewrites.
- `targets`: reads a request's model name by the engines' rules.
- `filters`: which endpoints may take a request. Add a new filter there.
- `cost`: scores the candidates. Add a new cost term there.
- `sessions`: keeps a session on one endpoint.
- `response_ids`: ids for stored responses that name their endpoint.
- `saturation`: whether an endpoint, or the pool, can begin more work.
- `flow_control`: whether a request goes now, waits or is refused.
- `queue`: the order of the requests that wait.
- `journal`: what happened to each recent request, and the tokens saved.
- `routes`: what the gateway is told of a choice.
- `reservations`: counts a routed request as load, and releases it when its response ends.
"""
