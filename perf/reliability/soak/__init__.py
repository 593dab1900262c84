"""The soak: hostile traffic and engine kills against a real server, and a verdict on whether anything wore down."""
