"""kvpick: a cache-aware Endpoint Picker for the Kubernetes Gateway API Inference Extension."""
