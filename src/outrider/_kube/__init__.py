"""Reaching a Kubernetes API server. The back end and the pool store share it, and it knows neither.

lightkube supplies the kubeconfig models, TLS and the plain credentials. Its typed client is left out: manifests here
are dicts with users' patches in them, and it lacks strict validation and the v1 exec protocol.
"""
