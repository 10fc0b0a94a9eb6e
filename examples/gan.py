"""A GAN that draws digits. Its two optimizers take turns, so the step is its own."""

import torch
from sklearn.datasets import load_digits
from torch import nn
from torch.nn.functional import softplus

import neutral_train as nt

NOISE_SIZE = 16


class GanTrainer(nt.Trainer):
    def train_one_iter(self) -> None:
        generator, critic = self.model["generator"], self.model["critic"]
        generator_optimizer, critic_optimizer = self.optimizer
        real = self.next_batch()

        with self.forward_scope():
            fake = generator(torch.randn(len(real), NOISE_SIZE, device=self.device))
            loss = softplus(-critic(real)) + softplus(critic(fake.detach()))
        self.backward({"critic_loss": loss})
        self.update(critic_optimizer)

        with self.forward_scope():
            loss = softplus(-critic(fake))
        self.backward({"generator_loss": loss})
        self.update(generator_optimizer)


def mlp(*sizes: int) -> nn.Sequential:
    first, hidden, last = sizes
    return nn.Sequential(
        nn.Linear(first, hidden),
        nn.LeakyReLU(0.2),
        nn.Linear(hidden, hidden),
        nn.LeakyReLU(0.2),
        nn.Linear(hidden, last),
    )


def main() -> None:
    parser = nt.ConfigArgumentParser(description=__doc__)
    parser.add_argument("--iters", type=int, default=4000)
    parser.add_argument("--work-dir", default="work_dir/gan")
    parser.add_argument("--amp", choices=["bfloat16", "float16"])
    args = parser.parse_args()
    nt.set_random_seed(0)

    generator = nn.Sequential(mlp(NOISE_SIZE, 128, 64), nn.Sigmoid())
    model = nn.ModuleDict({"generator": generator, "critic": mlp(64, 128, 1)})
    trainer = GanTrainer(
        model,
        [torch.optim.Adam(part.parameters(), 1e-3, (0.5, 0.999)) for part in model.values()],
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
    noise = torch.randn(64, NOISE_SIZE, device=trainer.device)

    def draw_samples() -> None:
        trainer.log_image("samples", generator(noise).reshape(-1, 1, 8, 8))

    trainer.register_hook(nt.EvalHook(500, draw_samples))
    trainer.train()
    print(f"See the digits with: tensorboard --logdir {trainer.tb_log_dir}")


if __name__ == "__main__":
    main()
