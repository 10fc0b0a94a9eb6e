"""gan.py in Gluon: a GAN that draws digits, with two optimizers that take turns."""

import neutral_train_mxnet  # noqa: F401  # Makes the import of MXNet work.

# isort: split
import mxnet as mx
import numpy as np
from mxnet import gluon, nd
from sklearn.datasets import load_digits

import neutral_train as nt

NOISE_SIZE = 16


def softplus(values: nd.NDArray) -> nd.NDArray:
    return nd.Activation(values, "softrelu")


class GanTrainer(nt.Trainer):
    def train_one_iter(self) -> None:
        generator, critic = self.model.generator, self.model.critic
        generator_optimizer, critic_optimizer = self.optimizer
        real = self.next_batch()

        with self.forward_scope():
            fake = generator(nd.random.randn(len(real), NOISE_SIZE, ctx=self.device))
            loss = softplus(-critic(real)) + softplus(critic(fake.detach()))
        self.backward({"critic_loss": loss})
        self.update(critic_optimizer)

        with self.forward_scope():
            loss = softplus(-critic(fake))
        self.backward({"generator_loss": loss})
        self.update(generator_optimizer)


def mlp(first: int, hidden: int, last: int, activation: str | None = None) -> gluon.Block:
    net = gluon.nn.HybridSequential()
    for size in (first, hidden):
        net.add(gluon.nn.Dense(hidden, in_units=size), gluon.nn.LeakyReLU(0.2))
    net.add(gluon.nn.Dense(last, activation, in_units=hidden))
    return net


class Gan(gluon.Block):
    def __init__(self) -> None:
        super().__init__()
        self.generator, self.critic = mlp(NOISE_SIZE, 128, 64, "sigmoid"), mlp(64, 128, 1)


def main() -> None:
    parser = nt.ConfigArgumentParser(description=__doc__)
    parser.add_argument("--iters", type=int, default=4000)
    parser.add_argument("--work-dir", default="work_dir/gan_gluon")
    parser.add_argument("--amp", choices=["bfloat16", "float16"])
    args = parser.parse_args()
    nt.set_random_seed(0)

    model = Gan()
    model.initialize(mx.init.Xavier())
    model.hybridize()
    adam = {"learning_rate": 1e-3, "beta1": 0.5}
    trainer = GanTrainer(
        model,
        [gluon.Trainer(p.collect_params(), "adam", adam) for p in (model.generator, model.critic)],
        None,
        nt.data.Loader(load_digits().data / 16, batch_size=64, shuffle=True),
        max_iters=args.iters,
        work_dir=args.work_dir,
        checkpoint_period=1000,
        log_period=500,
        enable_amp=args.amp is not None,
        amp_dtype=args.amp,
        device="auto",
        seed=0,
    )
    noise = nd.array(np.random.randn(64, NOISE_SIZE), trainer.device)

    def draw_samples() -> None:
        trainer.log_image("samples", model.generator(noise).reshape(-1, 1, 8, 8))

    trainer.register_hook(nt.EvalHook(500, draw_samples))
    trainer.train()
    print(f"See the digits with: tensorboard --logdir {trainer.tb_log_dir}")


if __name__ == "__main__":
    main()
