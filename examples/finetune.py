"""Fine-tunes distilgpt2 for a few steps with Trainer, with and without `fs.patch`.

It downloads the model from huggingface.co. The text is Python's own help on its keywords.
"""

import tempfile
from pydoc_data.topics import topics

import torch
import transformers

import fused_softmax as fs

MODEL_NAME = "distilbert/distilgpt2"
tokenizer = transformers.AutoTokenizer.from_pretrained(MODEL_NAME)
rows = tokenizer(list(topics.values())[:16], max_length=96, truncation=True)["input_ids"]
data = [{"input_ids": row, "labels": row} for row in rows]


def train_model(prepare):
    model = prepare(transformers.AutoModelForCausalLM.from_pretrained(MODEL_NAME))
    with tempfile.TemporaryDirectory() as output_directory:
        arguments = transformers.TrainingArguments(
            output_directory,
            max_steps=3,
            per_device_train_batch_size=1,
            gradient_accumulation_steps=2,
            logging_steps=1,
            save_strategy="no",
            disable_tqdm=True,
            dataloader_pin_memory=False,
        )
        trainer = transformers.Trainer(model, arguments, train_dataset=data)
        trainer.remove_callback(transformers.PrinterCallback)
        trainer.train()
    steps = [step for step in trainer.state.log_history if "loss" in step]
    return torch.tensor([[step["loss"], step["grad_norm"]] for step in steps])


original, patched = train_model(lambda model: model), train_model(fs.patch)
print("step  loss (original, patched)  gradient norm (original, patched)")
for step, (a, b) in enumerate(zip(original, patched, strict=True), 1):
    print(f"{step:4}  {a[0]:12.4f} {b[0]:9.4f}    {a[1]:15.4f} {b[1]:9.4f}")
torch.testing.assert_close(patched, original, rtol=1e-3, atol=0)
