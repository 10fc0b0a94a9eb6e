"""A GAN that draws digits: two optimizers, so the step is its own. The rest is the Trainer's."""

from typing import Any

import torch
from sklearn.datasets import load_digits
from torch import nn
from torch.nn.functional import softplus

import neutral_train as nt

NOISE_SIZE = 16


class SavedOptimizer(nt.HookBase):
    """Puts a second optimizer's state into the checkpoints."""

    def __init__(self, optimizer: torch.optim.Optimizer) -> None:
        self.optimizer = optimizer

    def state_dict(self) -> dict[str, Any]:
        return self.optimizer.state_dict()

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self.optimizer.load_state_dict(state)


class GanTrainer(nt.Trainer):
    def __init__(
        self, generator: nn.Module, critic: nn.Module, loader: Any, **options: Any
    ) -> None:
        self.generator, self.critic = generator, critic
        generator_optimizer, self.critic_optimizer = (
            torch.optim.Adam(part.parameters(), lr=1e-3, betas=(0.5, 0.999))
            for part in (generator, critic)
        )
        both = nn.ModuleDict({"generator": generator, "critic": critic})
        super().__init__(both, generator_optimizer, None, loader, **options)
        self.register_hook(SavedOptimizer(self.critic_optimizer))

    def train_one_iter(self) -> None:
        real = self.next_batch()
        fake = self.generator(torch.randn(len(real), NOISE_SIZE, device=self.device))

        critic_loss = (softplus(-self.critic(real)) + softplus(self.critic(fake.detach()))).mean()
        self.critic_optimizer.zero_grad()
        critic_loss.backward()
        self.average_gradients()  # Over the ranks. Only `self.optimizer` does this by itself.
        self.critic_optimizer.step()

        generator_loss = softplus(-self.critic(fake)).mean()
        self.optimizer.zero_grad()
        generator_loss.backward()
        self.optimizer.step()

        self.log(critic_loss=critic_loss, generator_loss=generator_loss)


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
    args = parser.parse_args()
    nt.set_random_seed(0)

    generator = nn.Sequential(mlp(NOISE_SIZE, 128, 64), nn.Sigmoid())
    loader = nt.data.Loader(load_digits().data / 16, batch_size=64, shuffle=True)
    trainer = GanTrainer(
        generator,
        mlp(64, 128, 1),
        loader,
        max_iters=args.iters,
        work_dir=args.work_dir,
        checkpoint_period=1000,
        log_period=500,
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
