"""A whole run of a small transformer on padded batches, against transformers' Trainer.

With --device cuda it takes a larger model, and bfloat16.
"""

import argparse

import torch
import transformers
from rounds import print_ratios, time_whole_calls
from torch.nn.utils.rnn import pad_sequence
from torch.utils.data import DataLoader

import neutral_train as nt

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("--device", choices=["cpu", "cuda"], default="cpu")
parser.add_argument("--rounds", type=int, default=9)
args = parser.parse_args()
ON_GPU, ACCUMULATE, RATE = args.device == "cuda", 4, 1e-3
WIDTH, LAYERS, LONGEST, BATCH, STEPS = (512, 6, 256, 32, 400) if ON_GPU else (128, 2, 48, 8, 200)


def collate(samples):
    labels = pad_sequence(samples, batch_first=True, padding_value=-100)
    return {"input_ids": labels.clamp(min=0), "attention_mask": labels >= 0, "labels": labels}


def new_model():
    sizes = {"n_embd": WIDTH, "n_layer": LAYERS, "n_head": 4, "n_positions": LONGEST}
    config = transformers.GPT2Config(vocab_size=1000, bos_token_id=0, eos_token_id=0, **sizes)
    return transformers.GPT2LMHeadModel(config).to(args.device)


def loader():
    return DataLoader(samples, BATCH, shuffle=True, collate_fn=collate)


def theirs():
    settings = transformers.TrainingArguments(
        "out",
        per_device_train_batch_size=BATCH,
        gradient_accumulation_steps=ACCUMULATE,
        num_train_epochs=1,
        learning_rate=RATE,
        max_grad_norm=1,
        logging_steps=50 // ACCUMULATE,
        use_cpu=not ON_GPU,
        bf16=ON_GPU,
        remove_unused_columns=False,
        report_to="none",
    )
    return transformers.Trainer(new_model(), settings, collate, samples).train


def ours():
    options = {"accumulate": ACCUMULATE, "clip_grad_norm": 1, "enable_amp": ON_GPU}
    parts = nt.optim.AdamW(RATE, weight_decay=0), nt.schedules.Polynomial(), loader()
    return nt.Trainer(new_model(), *parts, max_epochs=1, by_epoch=False, **options).train


def bare_loop():
    optimizer = torch.optim.AdamW((model := new_model()).parameters(), RATE, fused=True)

    def train():
        for number, batch in enumerate(loader(), 1):
            with torch.autocast(args.device, torch.bfloat16, enabled=ON_GPU):
                loss = model(**{n: x.to(args.device) for n, x in batch.items()}).loss
            (loss / ACCUMULATE).backward()
            if number % ACCUMULATE == 0:
                torch.nn.utils.clip_grad_norm_(model.parameters(), 1)
                optimizer.step()
                optimizer.zero_grad()

    return train


torch.manual_seed(0)
lengths = torch.randint(LONGEST // 4, LONGEST + 1, (BATCH * STEPS,))
samples = [torch.randint(1000, (length,)) for length in lengths]
contenders = {"transformers": theirs, "neutral_train": ours, "bare loop": bare_loop}
wait = torch.cuda.synchronize if ON_GPU else lambda: None
print_ratios(time_whole_calls(contenders, STEPS, args.rounds, wait), "transformers")
