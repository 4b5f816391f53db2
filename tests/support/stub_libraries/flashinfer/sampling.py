"""Has the parameter names of FlashInfer 0.7, and samples by taking the argmax."""


def softmax(logits, temperature=1.0):
    return (logits / temperature).softmax(-1)


def top_p_renorm_probs(probs, top_p):
    mass_above = (probs[:, None] * (probs[:, None] > probs[..., None])).sum(-1)
    kept = probs * (mass_above < top_p)
    return kept / kept.sum(-1, keepdim=True)


def sampling_from_logits(logits):
    return logits.argmax(-1)


def top_k_top_p_sampling_from_logits(logits, top_k, top_p):
    return logits.argmax(-1)


def top_k_sampling_from_probs(probs, top_k):
    return probs.argmax(-1)


def top_p_sampling_from_probs(probs, top_p):
    return probs.argmax(-1)


def min_p_sampling_from_probs(probs, min_p):
    return probs.argmax(-1)
