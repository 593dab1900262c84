"""Turns the scheduler's plans into sampled tokens. Start at `model_runner.py`.

All per-sequence state lives on the device. Only `device.py` copies data to or from the device, or waits for it.
"""
