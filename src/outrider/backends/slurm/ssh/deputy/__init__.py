"""The runner's hands on the login node. Standard library, Python 3.8+.

It arrives over the connection, lives in memory, and ends with the connection. It does nothing unasked, so a lease
that it renews proves that the runner is alive.
"""
