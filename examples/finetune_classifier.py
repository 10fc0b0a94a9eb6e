"""Fine-tunes a transformers model to classify text. Stop it and run it again: it continues."""

import csv
import itertools
from pathlib import Path

import transformers as hf
from torch.utils.data import DataLoader, random_split
from torchmetrics.classification import MulticlassF1Score

import neutral_train as nt


def read_rows(path: str | None) -> list[tuple[str, str]]:
    if path:
        with open(path, newline="", encoding="utf-8-sig") as file:
            return [(row["text"], row["label"]) for row in csv.DictReader(file)]
    things = ["The film", "Her first novel", "Our room", "The soup", "That concert in the park"]
    verbs = ["was", "seemed", "turned out to be", "struck everyone as"]
    words = {"good": "superb lovely charming great", "bad": "awful dull dreadful poor"}
    pairs = [(word, label) for label in words for word in words[label].split()]
    return [
        (f"{t} {v} {w}.", label) for t, v, (w, label) in itertools.product(things, verbs, pairs)
    ]


def main() -> None:
    parser = nt.ConfigArgumentParser(description=__doc__)
    parser.add_argument("--model", default="distilbert/distilbert-base-uncased")
    parser.add_argument("--data", help="a CSV file with the columns text and label")
    parser.add_argument("--epochs", type=int, default=3)
    parser.add_argument("--work-dir", default="work_dir/finetune_classifier")
    args = parser.parse_args()
    nt.set_random_seed(0)

    rows = read_rows(args.data)
    names = dict(enumerate(sorted({label for _, label in rows})))
    ids = {name: number for number, name in names.items()}
    tokenizer = hf.AutoTokenizer.from_pretrained(args.model)
    samples = [{**tokenizer(text, truncation=True), "label": ids[label]} for text, label in rows]
    train_set, val_set = random_split(samples, [0.8, 0.2])
    collate = hf.DataCollatorWithPadding(tokenizer)
    train_loader = DataLoader(train_set, 16, shuffle=True, collate_fn=collate)
    val_loader = DataLoader(val_set, 64, collate_fn=collate)

    model = hf.AutoModelForSequenceClassification.from_pretrained(args.model, id2label=names)
    options = {"max_epochs": args.epochs, "work_dir": args.work_dir, "max_num_checkpoints": 1}
    trainer = nt.Trainer(model, nt.optim.AdamW(5e-5), None, train_loader, device="auto", **options)
    metrics = {"f1": MulticlassF1Score(len(names)), "val_loss": "cross_entropy"}
    trainer.register_hook(nt.EvalHook(1, lambda: nt.evaluate(model, val_loader, metrics)))
    trainer.train()
    model.save_pretrained(Path(args.work_dir, "model"))
    tokenizer.save_pretrained(Path(args.work_dir, "model"))


if __name__ == "__main__":
    main()
