"""The soak: hostile traffic, hang-ups, kills and freezes against a real server, and a verdict on what wore down."""
