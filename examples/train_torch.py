"""A PyTorch model, optimizer, scheduler and loader, as they are, under the Trainer."""

import torch
from sklearn.datasets import load_digits
from torch import nn
from torch.utils.data import DataLoader, TensorDataset, random_split

import neutral_train as nt


def main() -> None:
    parser = nt.ConfigArgumentParser(description=__doc__)
    parser.add_argument("--epochs", type=int, default=15)
    parser.add_argument("--lr", type=float, default=0.1)
    parser.add_argument("--work-dir", default="work_dir/train_torch")
    args = parser.parse_args()
    nt.set_random_seed(0)

    images, labels = load_digits(return_X_y=True)
    digits = TensorDataset(torch.tensor(images / 16, dtype=torch.float32), torch.tensor(labels))
    train_set, val_set = random_split(digits, [0.8, 0.2])
    train_loader = DataLoader(train_set, batch_size=32, shuffle=True)
    val_loader = DataLoader(val_set, batch_size=256)

    model = nn.Sequential(nn.Linear(64, 128), nn.ReLU(), nn.Dropout(0.1), nn.Linear(128, 10))
    optimizer = torch.optim.SGD(model.parameters(), lr=args.lr, momentum=0.9)
    scheduler = torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, T_max=args.epochs)

    trainer = nt.Trainer(
        model,
        optimizer,
        scheduler,
        train_loader,
        max_epochs=args.epochs,
        work_dir=args.work_dir,
        loss_fn=nn.CrossEntropyLoss(),
        warmup_t=20,
        device="auto",
    )
    trainer.register_hook(nt.EvalHook(1, lambda: nt.evaluate(model, val_loader, "accuracy")))
    trainer.train()
    print(f"accuracy: {trainer.metric_storage['accuracy'].latest:.3f}")


if __name__ == "__main__":
    main()
