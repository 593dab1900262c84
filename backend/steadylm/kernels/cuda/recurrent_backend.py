"""The GPU's `RecurrentKernels`. Their tiles are fixed, and they are batch-invariant in every mode."""

from steadylm.kernels.cuda import causal_conv, norms, scan


class CudaRecurrentKernels:
    causal_conv = staticmethod(causal_conv.causal_conv)
    gated_delta_rule = staticmethod(scan.gated_delta_rule)
    mamba2_scan = staticmethod(scan.mamba2_scan)
    gated_rms_norm = staticmethod(norms.gated_rms_norm)
