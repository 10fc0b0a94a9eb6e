"""A Gluon net, trainer, scheduler and loader, as they are, under the Trainer."""

import neutral_train_mxnet  # noqa: F401  # Makes the import of MXNet work.

# isort: split
import mxnet as mx
import numpy as np
from mxnet import gluon
from sklearn.datasets import load_digits

import neutral_train as nt


def main() -> None:
    parser = nt.ConfigArgumentParser(description=__doc__)
    parser.add_argument("--epochs", type=int, default=15)
    parser.add_argument("--lr", type=float, default=0.1)
    parser.add_argument("--work-dir", default="work_dir/train_gluon")
    args = parser.parse_args()
    nt.set_random_seed(0)

    images, labels = load_digits(return_X_y=True)
    images = (images / 16).astype(np.float32)
    train_set, val_set = (
        gluon.data.ArrayDataset(images[part], labels[part])
        for part in np.split(np.random.permutation(len(labels)), [1438])
    )
    train_loader = gluon.data.DataLoader(train_set, batch_size=32, shuffle=True)
    val_loader = gluon.data.DataLoader(val_set, batch_size=256)

    net = gluon.nn.HybridSequential()
    net.add(gluon.nn.Dense(128, activation="relu"), gluon.nn.Dropout(0.1), gluon.nn.Dense(10))
    net.initialize(mx.init.Xavier())
    net.hybridize()
    optimizer = gluon.Trainer(
        net.collect_params(), "sgd", {"learning_rate": args.lr, "momentum": 0.9}
    )
    scheduler = mx.lr_scheduler.CosineScheduler(args.epochs * len(train_loader), base_lr=args.lr)

    trainer = nt.Trainer(
        net,
        optimizer,
        scheduler,
        train_loader,
        max_epochs=args.epochs,
        work_dir=args.work_dir,
        loss_fn=gluon.loss.SoftmaxCrossEntropyLoss(),
        by_epoch=False,
        warmup_t=20,
        device="auto",
    )
    trainer.register_hook(nt.EvalHook(1, lambda: nt.evaluate(net, val_loader, "accuracy")))
    trainer.train()
    print(f"accuracy: {trainer.metric_storage['accuracy'].latest:.3f}")


if __name__ == "__main__":
    main()
