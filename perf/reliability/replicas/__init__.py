"""Two replicas on a local Ray, against one plain server: failover, routing, draining and what the hop costs."""
