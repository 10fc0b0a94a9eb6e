"""A least-squares GAN for either backend. A batch is (noise, real samples)."""

import neutral_train as nt


def build(kit, dtype="float32"):
    generator, critic = kit.mlp((4, 8, 2), dtype), kit.mlp((2, 8, 1), dtype)
    model = kit.module(None, generator=generator, critic=critic)
    return model, [kit.native_adam(generator, 0.01), kit.native_sgd(critic, 0.05, 0.5)]


def critic_loss(model, real, fake):
    return ((model.critic(real) - 1) ** 2).mean() + (model.critic(fake.detach()) ** 2).mean()


def generator_loss(model, fake):
    return ((model.critic(fake) - 1) ** 2).mean()


class GanTrainer(nt.Trainer):
    generator_period = 1

    def train_one_iter(self):
        noise, real = self.next_batch()
        with self.forward_scope():
            fake = self.model.generator(noise)
            loss = critic_loss(self.model, real, fake)
        self.backward({"critic": loss})
        self.update(self.optimizer[1])
        if self.cur_iter % self.generator_period == 0:
            with self.forward_scope():
                loss = generator_loss(self.model, fake)
            self.backward({"generator": loss})
            self.update(self.optimizer[0])
