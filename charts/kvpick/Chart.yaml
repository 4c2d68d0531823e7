apiVersion: v2
name: kvpick
description: A cache-aware Endpoint Picker for an InferencePool
type: application
version: 0.1.0
appVersion: 0.1.0
# The first version with native sidecars on by default. The suffix admits vendors' builds, such as 1.33.1-gke.1.
kubeVersion: ">=1.29.0-0"
