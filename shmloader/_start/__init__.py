"""Starts a worker's process: by fork, spawn or forkserver, or from the template."""
