"""KTO and GRPO in plain PyTorch. trl_agreement.py compares these statements with TRL's trainers."""

import torch


def answer_log_probabilities(model, prompts, answers, temperature=1.0):
    """Returns those of each answer's tokens. Every sample has a row of its own, so nothing here knows of packing."""
    samples = [[*prompt, *answer] for prompt, answer in zip(prompts, answers, strict=True)]
    length = max(map(len, samples))
    tokens = torch.tensor([sample + [0] * (length - len(sample)) for sample in samples], device=model.device)
    logits = model(tokens[:, :-1], use_cache=False).logits.float() / temperature
    chosen = logits.log_softmax(-1).gather(-1, tokens[:, 1:, None])[..., 0]
    return [
        row[len(prompt) - 1 : len(sample) - 1] for row, prompt, sample in zip(chosen, prompts, samples, strict=True)
    ]


def kto_loss(gains, mismatched_gains, labels, beta, desirable_weight, undesirable_weight):
    """Returns the loss and the estimate of the KL. A gain is an answer's log-probability less the reference's."""
    kl = mismatched_gains.mean().detach().clamp(min=0)
    desirable = desirable_weight * (1 - torch.sigmoid(beta * (gains - kl)))
    undesirable = undesirable_weight * (1 - torch.sigmoid(beta * (kl - gains)))
    return torch.where(labels, desirable, undesirable).mean(), kl


def advantages_of(rewards, weights, generations):
    """`rewards` has a row for each answer, with the number or None that each function has given it."""
    table = torch.tensor([[torch.nan if each is None else each for each in row] for row in rewards], dtype=torch.double)
    totals = (table * torch.tensor(weights)).nansum(1).masked_fill(table.isnan().all(1), torch.nan)
    groups = totals.view(-1, generations)
    centred = groups - groups.nanmean(1, keepdim=True)
    deviations = (centred.square().nansum(1, keepdim=True) / ((~groups.isnan()).sum(1, keepdim=True) - 1)).sqrt()
    return (centred / (deviations + 1e-4)).nan_to_num(0).flatten().float()


def grpo_loss(now, old, reference, advantages, clip_low, clip_high, kl_beta):
    """Each tensor has an entry for each token of all answers. Returns the loss, the KL and the clipped share."""
    ratio = (now - old).exp()
    plain, clipped = ratio * advantages, ratio.clamp(1 - clip_low, 1 + clip_high) * advantages
    kl = ratio * ((reference - now).exp() - (reference - now) - 1)
    return (kl_beta * kl - torch.min(plain, clipped)).mean(), kl.mean(), (clipped < plain).float().mean()
