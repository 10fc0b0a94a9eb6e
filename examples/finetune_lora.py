"""Fine-tunes a language model with LoRA. Stop it and run it again: it continues."""

from pathlib import Path
from pydoc_data.topics import topics

import peft
import transformers as hf
from torch.utils.data import DataLoader, random_split

import neutral_train as nt


def main() -> None:
    parser = nt.ConfigArgumentParser(description=__doc__)
    parser.add_argument("--model", default="distilbert/distilgpt2")
    parser.add_argument("--data", help="a text file; the default is a part of Python's own help")
    parser.add_argument("--epochs", type=int, default=2)
    parser.add_argument("--work-dir", default="work_dir/finetune_lora")
    args = parser.parse_args()
    nt.set_random_seed(0)

    text = Path(args.data).read_text("utf-8") if args.data else topics["types"]
    paragraphs = [" ".join(part.split()) for part in text.split("\n\n") if len(part.split()) > 3]
    tokenizer = hf.AutoTokenizer.from_pretrained(args.model)
    tokenizer.pad_token = tokenizer.pad_token or tokenizer.eos_token
    samples = [tokenizer(paragraph, truncation=True, max_length=64) for paragraph in paragraphs]
    train_set, val_set = random_split(samples, [0.9, 0.1])
    collate = hf.DataCollatorForLanguageModeling(tokenizer, mlm=False)
    train_loader = DataLoader(train_set, 4, shuffle=True, collate_fn=collate)
    val_loader = DataLoader(val_set, 4, collate_fn=collate)

    lora = peft.LoraConfig(task_type="CAUSAL_LM", r=4, lora_alpha=16)
    model = peft.get_peft_model(hf.AutoModelForCausalLM.from_pretrained(args.model), lora)
    trainer = nt.Trainer(
        model,
        nt.optim.AdamW(1e-3),
        None,
        train_loader,
        max_epochs=args.epochs,
        work_dir=args.work_dir,
        accumulate=2,
        clip_grad_norm=1.0,
        device="auto",
        checkpoint_frozen=False,  # Checkpoints hold only the adapter and its optimizer state.
    )
    trainer.register_hook(nt.EvalHook(1, lambda: nt.evaluate(model, val_loader), prefix="val_"))
    trainer.train()
    model.save_pretrained(Path(args.work_dir, "adapter"))
    tokenizer.save_pretrained(Path(args.work_dir, "adapter"))


if __name__ == "__main__":
    main()
