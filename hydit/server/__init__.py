"""The queue in front of the GPU, and the HTTP API."""
