"""How an operator finds out whether routing works, and why a request went where it did.

- `admin`: the HTTP routes /metrics, /state, /explain and /doctor.
- `state`: the pool's present state, for /state and for the gauges of /metrics.
- `savings`: the hit rates of /report.
- `pool_labels`: joins the metrics of several pools.
- `exactness`: each endpoint's cache layout, and why its predictions may be approximate.
- `explain`: what a pick would do.
- `selfcheck`: the checks that run all the time, and judge by real traffic.
- `doctor`: tries the whole set-up on demand, with a `probe` of each engine.
"""
