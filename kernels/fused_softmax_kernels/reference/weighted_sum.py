"""The parts of `sum(weight * exp(x))`."""

from math import inf

from ..signatures import WeightedSum, WeightedTerms


def weighted_sum(terms: WeightedTerms, dim: int) -> WeightedSum:
    x = terms.x.masked_fill(terms.weight == 0, -inf)
    max_logit = x.amax(dim, keepdim=True)
    products, is_max = terms.weight * (x - max_logit).exp(), x == max_logit
    return WeightedSum(
        max_logit.squeeze(dim),
        products.where(is_max, 0).sum(dim),
        products.where(~is_max, 0).sum(dim),
    )
