"""Row statistics and losses of a linear layer's logits, computed in chunks of tokens."""
