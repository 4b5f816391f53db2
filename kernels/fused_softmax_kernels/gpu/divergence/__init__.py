"""The divergence between two softmaxes, and its gradient. See `signatures.DivergenceStats`.

`u` and `v` are the student's and the teacher's logits after the softcap.
"""
