"""A transformers Trainer meets a text with no label left. Its own log would hide that NaN loss.

python examples/guard_transformers.py [OUTPUT_DIR]
"""

import sys

import torch
from transformers import BertConfig, BertForMaskedLM, Trainer, TrainingArguments, set_seed

from anomaly.integrations.transformers import attach

set_seed(0)
config = BertConfig(
    vocab_size=50, hidden_size=16, num_hidden_layers=2, num_attention_heads=2, intermediate_size=32
)
texts = [{"input_ids": tokens, "labels": tokens} for tokens in torch.randint(50, (24, 8))]
texts[13]["labels"] = torch.full((8,), -100)  # all that could be predicted was cut off

arguments = TrainingArguments(
    sys.argv[1] if len(sys.argv) > 1 else "trainer_output",
    per_device_train_batch_size=1,
    gradient_accumulation_steps=2,
    num_train_epochs=1,
    learning_rate=0.01,
    save_strategy="no",
    disable_tqdm=True,
)
trainer = Trainer(BertForMaskedLM(config), arguments, train_dataset=texts)
attach(trainer, on_anomaly="skip")
result = trainer.train()
print(f"final loss {result.training_loss:.4f}")
