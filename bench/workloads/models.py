"""Downloads the pretrained language models, and tokenizes text for them."""

from pydoc_data.topics import topics

import torch

STUDENT_MODEL, TEACHER_MODEL = "distilbert/distilgpt2", "openai-community/gpt2"


def load_model(name: str = STUDENT_MODEL) -> torch.nn.Module:
    import transformers

    return transformers.AutoModelForCausalLM.from_pretrained(name)


def make_token_ids(row_count: int, length: int) -> torch.Tensor:
    """Returns the first `row_count * length` tokens of Python's help topics."""
    import transformers

    tokenizer = transformers.AutoTokenizer.from_pretrained(STUDENT_MODEL)
    text = " ".join(" ".join(topics.values()).split()[: row_count * length])
    token_ids = tokenizer(text, verbose=False)["input_ids"][: row_count * length]
    return torch.tensor(token_ids).view(row_count, length)
