"""Reference implementations in PyTorch's operators, and the error bounds of the comparisons."""

from math import inf, log

import torch
import torch.nn.functional as F

import fused_softmax as fs

DTYPES = [torch.float32, torch.bfloat16, torch.float16, torch.float64]


def make_logits(*shape, dtype=torch.float32):
    """Returns logits with a wide spread and outliers, so that errors in probabilities are large."""
    return (3 * torch.randn(shape) + 8 * (torch.rand(shape) < 0.01)).to(dtype)


def make_targets(x, dim=1, ignored=0.25):
    target = torch.randint(x.shape[dim], x.sum(dim).shape, device=x.device)
    return target.masked_fill(torch.rand(target.shape, device=x.device) < ignored, -100)


def transform_logits(x, temperature=1.0, softcap=None, mask=None, bias=None):
    x = x if mask is None else x.where(mask, 0)
    z = (x if softcap is None else softcap * torch.tanh(x / softcap)) / temperature
    z = z if bias is None else z + bias.to(z.dtype)
    return z if mask is None else z.where(mask, -inf)


def log_softmax(x, dim=-1, mask=None, **options):
    z = transform_logits(x, mask=mask, **options)
    if mask is None:
        return z.log_softmax(dim)
    mask = mask.expand(x.shape)
    return z.where(mask.any(dim, keepdim=True), 0).log_softmax(dim).where(mask, -inf)


def softmax(x, dim=-1, mask=None, **options):
    z = transform_logits(x, mask=mask, **options)
    if mask is None:
        return z.softmax(dim)
    mask = mask.expand(x.shape)
    return z.where(mask.any(dim, keepdim=True), 0).softmax(dim).where(mask, 0)


def cross_entropy(
    x, target, weight=None, *, dim=1, temperature=1.0, softcap=None, z_loss=0.0, **options
):
    z, is_soft = (
        transform_logits(x, temperature, softcap).movedim(dim, 1),
        target.is_floating_point(),
    )
    target = target.movedim(dim, 1) if is_soft else target.long()
    loss = F.cross_entropy(z, target, weight, **options)
    if not z_loss:
        return loss
    non_ignored = (
        torch.ones_like(z[:, 0]).bool() if is_soft else target != options.get("ignore_index", -100)
    )
    z_term = z_loss * z.logsumexp(1).square() * non_ignored
    reduction = options.get("reduction", "mean")
    if reduction == "mean":
        row_weights = non_ignored if is_soft or weight is None else weight[target[non_ignored]]
        return loss + z_term.sum() / row_weights.sum()
    return loss + (z_term if reduction == "none" else z_term.sum())


def token_stats(x, target, **options):
    log_p, non_ignored = log_softmax(x, **options), target != -100
    if target.ndim == x.ndim:  # K targets per row
        target_log_probs, non_ignored = (
            log_p.gather(-1, target.clamp(min=0)).where(non_ignored, 0),
            non_ignored.any(-1),
        )
    else:
        target_log_probs = log_p.gather(-1, target.clamp(min=0)[..., None])[..., 0].where(
            non_ignored, 0
        )
    entropy = -(log_p.exp() * log_p.masked_fill(log_p == -inf, 0)).sum(-1)
    return (
        target_log_probs,
        entropy.where(non_ignored, 0),
        log_p.argmax(-1).where(non_ignored, -100),
    )


def divergence(
    x,
    teacher,
    dim=-1,
    beta=0.0,
    temperature=1.0,
    where=None,
    reduction="mean",
    softcap=None,
    teacher_softcap=None,
):
    log_s = transform_logits(x, temperature, softcap).log_softmax(dim)
    log_t = transform_logits(teacher, temperature, teacher_softcap).log_softmax(dim)

    def compute_kl(log_p, log_q):
        return (log_p.exp() * (log_p - log_q)).sum(dim)

    if beta in (0, 1):
        row_losses = compute_kl(log_s, log_t) if beta else compute_kl(log_t, log_s)
    else:
        log_m = torch.logaddexp(log_t + log(beta), log_s + log(1 - beta))
        row_losses = beta * compute_kl(log_t, log_m) + (1 - beta) * compute_kl(log_s, log_m)
    row_losses, row_count = (
        (row_losses, row_losses.numel())
        if where is None
        else (row_losses.where(where, 0), where.sum())
    )
    return (
        row_losses
        if reduction == "none"
        else row_losses.sum() / (row_count if reduction == "mean" else 1)
    )


def linear_divergence(
    x, w, teacher_x, teacher_w, linear_bias=None, teacher_bias=None, chunk_size=None, **options
):
    logits = F.linear(x, w, linear_bias), F.linear(teacher_x, teacher_w, teacher_bias)
    return divergence(*logits, **options)


def compute_head_logits(hidden, projection, linear_bias=None, low_rank=None):
    """Adds a low-rank pair's output as PEFT does: in the pair's dtype, and then cast back."""
    logits = F.linear(hidden, projection, linear_bias)
    return logits if low_rank is None else (logits + F.linear(*low_rank)).to(logits.dtype)


def linear_cross_entropy(
    hidden, projection, target, linear_bias=None, low_rank=None, chunk_size=None, **options
):
    logits = compute_head_logits(hidden, projection, linear_bias, low_rank)
    return cross_entropy(logits, target, dim=-1, **options)


def linear_token_stats(
    hidden, projection, target, linear_bias=None, low_rank=None, chunk_size=None, **options
):
    logits = compute_head_logits(hidden, projection, linear_bias, low_rank)
    return token_stats(logits, target, **options)


def assert_close(actual, exact, torch_result, terms=None, max_capped_logit=0.0):
    """Asserts that each element's error is within twice PyTorch's, plus derived rounding errors.

    `exact` is the float64 result. `torch_result` is PyTorch's in the same compute dtype; its worst
    relative error counts as at least 4 ulp. Float64 has no wider reference, so its bound is fixed.
    An element that is a sum can cancel, so its error is relative to its own magnitude plus that of
    its `terms`, which defaults to the mean magnitude of `exact`.

    The derived errors are the result's final rounding, and those of the exponent `d`, whose
    absolute error is the relative error of `exp(d)`. PyTorch's exponent can be exact by chance, so
    they cannot be measured from `torch_result`.

    - `d` is rounded four times, by 0.5 ulp each: subtracting the row maximum, the scale itself,
      multiplying by the scale, and by log2(e). So an element that is `exp(d)` times the largest
      has an error of 2|d| ulp.
    - A softcap adds up to 2 ulp to a logit, and to the row maximum. `max_capped_logit` bounds
      their magnitude: it is `softcap / temperature`.
    """
    assert actual.shape == exact.shape
    finite = exact.isfinite()
    assert torch.equal(actual.isnan(), exact.isnan())
    assert torch.equal(actual[exact.isinf()].double(), exact[exact.isinf()].double())
    if not finite.any():
        return
    if not actual.is_floating_point():
        assert torch.equal(actual, exact)
        return
    finfo, ulp = torch.finfo(actual.dtype), torch.finfo(torch_result.dtype).eps
    terms = exact[finite].abs().mean() if terms is None else torch.as_tensor(terms)
    # In a NaN row, the terms of a masked element are NaN, and the element must be exact.
    magnitude = (exact.abs() + terms.nan_to_num(0) + 1e-30)[finite]
    actual, exact, torch_result = (t[finite].double() for t in (actual, exact, torch_result))
    torch_error = (
        ((torch_result - exact).abs() / magnitude).nan_to_num(0, 0).max().clamp(min=4 * ulp)
    )
    exponent_error = min(ulp, torch.finfo(torch.float32).eps) * (
        2 * (magnitude.max() / magnitude).log() + 4 * max_capped_logit
    )
    tolerance = (2 * torch_error + exponent_error + 1e-13) * magnitude + finfo.eps / 2 * (
        exact.abs() + finfo.tiny
    )
    max_ratio, index = ((actual - exact).abs() / tolerance).max(0)
    assert max_ratio <= 1, (
        f"{max_ratio:.2f} times the allowed error: {actual[index]} vs {exact[index]}"
    )


def _run_with_gradients(function, arguments, keywords, dtype, upstream):
    """Returns `(results, gradients, upstream)`, with floating-point inputs cast to `dtype`."""
    leaves = []

    def make_leaf(t):
        if not isinstance(t, torch.Tensor) or not t.is_floating_point():
            return t
        clone = t.detach().to(dtype or t.dtype).requires_grad_(t.requires_grad)
        leaves.extend([clone] * t.requires_grad)
        return clone

    results = function(
        *[make_leaf(t) for t in arguments], **{k: make_leaf(v) for k, v in keywords.items()}
    )
    results = list(results) if isinstance(results, tuple) else [results]
    differentiable = [r for r in results if r.requires_grad]
    upstream = upstream or [torch.randn_like(r) + 0.5 for r in differentiable]
    cast_upstream = [g.to(r.dtype) for g, r in zip(upstream, differentiable, strict=True)]
    grads = torch.autograd.grad(differentiable, leaves, cast_upstream) if leaves else ()
    return [r.detach() for r in results], grads, upstream


def _compute_temperature_terms(x, x_terms, temperature):
    """Returns the summed magnitudes of the terms `-x * x_grad / temperature` of its gradient."""
    magnitudes = (x.detach() * x_terms).abs().nan_to_num(0, 0).sum_to_size(temperature.shape)
    return magnitudes / temperature.detach()


def check_function(
    fused_op, reference_op, *arguments, relative=False, rounds=False, terms=None, **keywords
):
    """Compares results and gradients with float64, under an upstream gradient that is not 1.

    `relative` bounds each result's error by its own magnitude. `rounds` says that PyTorch's
    gradient is computed from values rounded to the input's dtype, such as softmax's saved output or
    a linear layer's logits; "forward too" says that its result is as well. `terms(results,
    upstream)` returns the magnitudes of the terms of the first gradient: see `assert_close`.
    """
    dtype = arguments[0].dtype
    compute_dtype = torch.promote_types(dtype, torch.float32)
    results, grads, upstream = _run_with_gradients(fused_op, arguments, keywords, None, None)
    exact, exact_grads, _ = _run_with_gradients(
        reference_op, arguments, keywords, torch.float64, upstream
    )
    torch_results, torch_grads, _ = _run_with_gradients(
        reference_op, arguments, keywords, compute_dtype, upstream
    )
    if rounds and dtype != compute_dtype:
        rounded_results, torch_grads, _ = _run_with_gradients(
            reference_op, arguments, keywords, dtype, upstream
        )
        torch_results = rounded_results if rounds == "forward too" else torch_results
    min_temperature = torch.as_tensor(keywords.get("temperature", 1.0)).min().item()
    max_capped_logit = keywords.get("softcap", 0) / min_temperature
    for versions in zip(results, exact, torch_results, strict=True):
        assert_close(*versions, 0 if relative else None, max_capped_logit)
    all_grad_terms = [terms(exact, upstream) if terms and grads else None, *[None] * len(grads)]
    if len(grads) == 2 and getattr(keywords.get("temperature"), "requires_grad", False):
        x_terms = exact_grads[0] if all_grad_terms[0] is None else all_grad_terms[0]
        all_grad_terms[1] = _compute_temperature_terms(
            arguments[0], x_terms, keywords["temperature"]
        )
    for *versions, grad_terms in zip(grads, exact_grads, torch_grads, all_grad_terms, strict=False):
        assert_close(*versions, grad_terms, max_capped_logit)
    return results[0] if len(results) == 1 else results


def _divide_by_temperature(t, options):
    return t.abs() / torch.as_tensor(options.get("temperature", 1.0)).detach()


def compute_softmax_terms(y, grad, dim, options):
    """Returns the summed magnitudes of the terms of softmax's gradient."""
    grad = _divide_by_temperature(grad, options)
    return y * (grad + (grad * y).sum(dim, keepdim=True))


def check_softmax(name, x, dim=-1, **options):
    """Runs `check_function` on "softmax" or "log_softmax", with its gradient's terms."""

    def compute_terms(results, upstream):
        if name == "softmax":
            return compute_softmax_terms(results[0], upstream[0], dim, options)
        grad = _divide_by_temperature(upstream[0], options)
        return grad + results[0].exp() * grad.sum(dim, keepdim=True)

    relative = name == "softmax"
    functions = getattr(fs, name), globals()[name]
    return check_function(
        *functions, x, dim, relative=relative, rounds=True, terms=compute_terms, **options
    )


def check_token_stats(x, target, **options):
    """Checks `token_stats`. The gradient's terms are `onehot - p` and `p * (entropy + log p)`."""

    def compute_terms(results, upstream):
        log_p = log_softmax(x.double(), **options).detach()
        log_probs_grad, entropy_grad = (
            _divide_by_temperature(g[..., None], options) for g in upstream
        )
        onehot = torch.arange(x.shape[-1], device=x.device) == target[..., None]
        entropy = results[1][..., None] - log_p.masked_fill(log_p == -inf, 0)
        return log_probs_grad * (onehot + log_p.exp()) + entropy_grad * log_p.exp() * entropy

    return check_function(
        as_stats_tuple(fs.token_stats), token_stats, x, target, terms=compute_terms, **options
    )


def check_divergence(x, teacher, dim=-1, fused_op=fs.divergence, **options):
    """Checks each row's divergence. The terms are `s` and `t`, times 1 and their logarithms."""
    options, inputs = options | {"dim": dim, "reduction": "none"}, (x, teacher)
    compute_dtype = torch.promote_types(torch.promote_types(x.dtype, teacher.dtype), torch.float32)
    (actual,), grads, upstream = _run_with_gradients(fused_op, inputs, options, None, None)
    (exact,), exact_grads, _ = _run_with_gradients(
        divergence, inputs, options, torch.float64, upstream
    )
    (torch_result,), torch_grads, _ = _run_with_gradients(
        divergence, inputs, options, compute_dtype, upstream
    )
    temperature = torch.as_tensor(options.get("temperature", 1.0)).detach()
    softcaps = options.get("softcap"), options.get("teacher_softcap")
    log_probs = [
        transform_logits(t.detach().double(), temperature, softcap).log_softmax(dim)
        for t, softcap in zip(inputs, softcaps, strict=True)
    ]
    terms = (log_probs[0].exp() + log_probs[1].exp()) * (
        1 - log_probs[0] - log_probs[1] + exact.unsqueeze(dim)
    )
    max_capped_logit = max(softcap or 0 for softcap in softcaps) / temperature.min().item()
    assert actual.dtype == compute_dtype and not (actual < 0).any()
    assert_close(actual, exact, torch_result, terms.sum(dim), max_capped_logit)
    grad_terms = terms * _divide_by_temperature(upstream[0].unsqueeze(dim), options)
    for grad, *references in zip(grads, exact_grads, torch_grads, strict=True):
        temperature_terms = (grad_terms * -(log_probs[0] + log_probs[1])).sum_to_size(grad.shape)
        assert_close(
            grad,
            *references,
            grad_terms if grad.shape == x.shape else temperature_terms,
            max_capped_logit,
        )


def as_stats_tuple(function):
    """Wraps `token_stats` or `linear_token_stats` to return `(log_probs, entropy, argmax)`."""

    def compute_stats(*arguments, **keywords):
        stats = function(*arguments, entropy=True, argmax=True, **keywords)
        return stats.log_probs, stats.entropy, stats.argmax

    return compute_stats
