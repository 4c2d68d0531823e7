"""Finds out which endpoints are in the pool, and passes the whole list to a callback.

There are two sources. `StaticPool` reads flags and a file. `Operator` follows an InferencePool in Kubernetes.

    static    `StaticPool`, and the syntax of `--endpoint` and `--endpoints-file`.
    operator  `Operator`, the loop that lists and watches the InferencePool, its pods and its policies.
              All pools share one `SharedWatch`.
    pods      Turns an InferencePool and its pods into endpoints.
    policies  Turns InferenceObjectives and InferenceModelRewrites into routing policies.
    gateways  Judges from an InferencePool whether gateways send its requests to this picker.
    api       The calls to the Kubernetes API, and the messages for their errors.
    watch     Runs kopf in a thread, to receive watch events.
    status    Writes the status of the PrefixIndex resource.

Every module but `static` loads the Kubernetes libraries, which takes seconds, so this file imports none of them.

A new source of endpoints is a class like `StaticPool`, which `extproc.app` starts. To read another field of a pod, add
it to the structs in `pods`. To follow another policy resource, add it to `policies` and to `Operator._read_policies`.
"""
