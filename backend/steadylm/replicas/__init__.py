"""Several Triton servers behind one gateway. Ray Serve places, watches and scales them, and a request survives the loss
of any one.

A request goes from the gateway through `pool.py` and `failover.py` to a replica's `worker.py`. Only `ray/` imports Ray.
"""
