"""Receipts: records of a request and its answer, which any server of the same model can check in one prefill.

`format.py` is the stored format, `recorder.py` makes a receipt while a request runs, and `verifier.py` checks one.
"""
