"""Samples, and what plain transformers makes of them."""

import torch
from transformers import AutoModelForCausalLM

from posttrain.data import Sample
from posttrain.losses import Head
from tests.losses.oracle import relative_error
from tests.saved_models import TOKENS

VOCAB = len(TOKENS)
STREAMED = {"memory_gb": 0, "batch_tokens": 30}


def make_samples(teachers, seed=0):
    """One sample for each entry of `teachers`: a name, or weights by name."""
    generator = torch.Generator().manual_seed(seed)
    samples = []
    for index, entry in enumerate(teachers):
        ids = torch.randint(VOCAB, (8 + 5 * index % 13,), generator=generator).tolist()
        weights = {entry: 1.0} if isinstance(entry, str) else entry
        samples.append(Sample.from_completion(f"s{index}", ids[:3], ids[3:], teachers=weights))
    return samples


def load(folder, **options):
    return AutoModelForCausalLM.from_pretrained(folder, **options).eval()


@torch.no_grad()
def plain_logits(model, sample):
    return model(sample.token_ids[None].long().to(model.device), use_cache=False).logits[0, :-1][sample.loss_mask[1:]]


def assert_same_logits(pool, name, model, samples, tolerance=1e-4):
    head = pool.head(name)
    for sample in samples:
        logits = head.logits(pool.hidden_states(name, sample).to(head.weight.device))
        assert relative_error(logits.cpu(), plain_logits(model, sample).double().cpu()) < tolerance


class Student:
    """Free hidden states for each sample, and a head."""

    def __init__(self, samples, device="cpu"):
        generator = torch.Generator().manual_seed(1)

        def leaf(*shape):
            return torch.randn(shape, generator=generator).to(device).requires_grad_()

        self.head = Head(leaf(VOCAB, 16))
        self.hidden = {sample.id: leaf(sample.trained_tokens, 16) for sample in samples}

    def train(self, pool, batches):
        total = 0.0
        for batch in batches:
            hidden = torch.cat([self.hidden[sample.id] for sample in batch])
            loss = pool.kl(hidden, self.head, batch, torch.ones_like(hidden[:, 0]).detach()).loss
            loss.backward()
            total += float(loss.detach())
        return total, self._take_gradients()

    def train_plainly(self, models, samples):
        total = 0.0
        for sample in samples:
            log_p = (self.hidden[sample.id].double() @ self.head.weight.double().T).log_softmax(1)
            for name, weight in sample.teachers.items():
                log_q = plain_logits(models[name], sample)[:, :VOCAB].to(log_p).log_softmax(1)
                total = total + weight * (log_p.exp() * (log_p - log_q)).sum()
        total.backward()
        return float(total.detach()), self._take_gradients()

    def _take_gradients(self):
        leaves = [self.head.weight, *self.hidden.values()]
        gradients = torch.cat([leaf.grad.flatten() for leaf in leaves])
        for leaf in leaves:
            leaf.grad = None
        return gradients
