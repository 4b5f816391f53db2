"""Edge-case rows for top-k and sampling."""

import torch

from support.reference import make_logits


def make_edge_case_rows(class_count, dtype=torch.float32):
    ramp, sparse_row = torch.linspace(-4, 4, class_count), torch.full((class_count,), -torch.inf)
    sparse_row[[class_count // 3, -1]] = torch.tensor([1.0, 2])
    rows = {
        "outliers": make_logits(class_count),
        "near uniform": torch.randn(class_count) / 10,
        "ascending": ramp,
        "descending": -ramp,
        "all equal": torch.ones(class_count),
        "many ties": torch.randn(class_count).round(),
        "mostly -inf": sparse_row,
        "mostly finfo.min": sparse_row.to(dtype).nan_to_num(),
    }
    return torch.stack([row.to(dtype) for row in rows.values()])
