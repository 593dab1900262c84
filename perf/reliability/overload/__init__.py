"""Ten times the load that the server can take. Does it keep its throughput, and refuse the rest at once?"""
