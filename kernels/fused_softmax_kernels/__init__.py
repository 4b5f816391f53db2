"""The kernels behind fused_softmax. `signatures` says what they take; none of this is public."""
