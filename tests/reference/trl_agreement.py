#!/usr/bin/env python3
"""Checks that plain_objectives.py says what TRL's trainers do. It needs `pip install trl`, which CI does without.

Each trainer takes a few steps on a small random model. The plain statement then takes the same steps, from the same
answers, and the losses and the weights must agree.
"""

import copy
import os
import random
import tempfile
from pathlib import Path

os.environ["HF_HUB_OFFLINE"] = "1"  # TRL would otherwise report its use.

import torch
import trl
from datasets import Dataset
from tokenizers import Tokenizer, models, pre_tokenizers
from transformers import PreTrainedTokenizerFast

import pytorch_training
from plain_objectives import advantages_of, answer_log_probabilities, grpo_loss, kto_loss
from random_models import VOCABULARY, llama, random_tokens, write_model

STEPS, RATE = 6, 1e-3
RULE = pytorch_training.AdamW(beta1=0.9, beta2=0.999, eps=1e-6, weight_decay=0, clip=1)
COMMON = {"max_steps": STEPS, "learning_rate": RATE, "lr_scheduler_type": "constant", "adam_epsilon": RULE.eps}
COMMON |= {"bf16": False, "use_cpu": True, "logging_steps": 1, "save_strategy": "no", "disable_tqdm": True}
END = VOCABULARY - 1


def numbers_tokenizer():
    tokenizer = Tokenizer(models.WordLevel({f"t{number}": number for number in range(END)} | {"<end>": END}, "<end>"))
    tokenizer.pre_tokenizer = pre_tokenizers.WhitespaceSplit()
    return PreTrainedTokenizerFast(tokenizer_object=tokenizer, eos_token="<end>", pad_token="<end>")


def spelled(tokens):
    return "".join(f" t{token}" for token in tokens)


def compare(name, trainer, start, batches, loss_of):
    plain = pytorch_training.train(start, batches, [RATE] * STEPS, RULE, loss_of=loss_of)
    losses = [line["loss"] for line in trainer.state.log_history if "loss" in line]
    loss_error = max(abs(one - other) for one, other in zip(losses, plain.losses, strict=True))
    before, after = pytorch_training.weights_of(start), pytorch_training.weights_of(trainer.model)
    change_error = max((plain.weights[key] - after[key]).norm() / (after[key] - before[key]).norm() for key in before)
    print(f"{name} against TRL {trl.__version__}: loss {loss_error:.1e}, worst tensor's change {change_error:.1e}")
    assert loss_error < 1e-4
    assert change_error < 0.01


def check_grpo(source):
    rng, weights, batches = random.Random(0), [1.0, -0.4], []

    def low(prompts, completion_ids, **columns):
        batches.append(
            {"prompts": [[int(word[1:]) for word in each.split()] for each in prompts], "answers": completion_ids}
        )
        return judged(completion_ids)[0]

    def length(completion_ids, **columns):
        return judged(completion_ids)[1]

    def judged(answers):
        shares = [sum(token < 60 for token in answer) / len(answer) if answer[0] % 3 else None for answer in answers]
        return shares, [len(answer) / 8 if answer[0] % 2 else None for answer in answers]

    settings = {"num_generations": 4, "num_iterations": 3, "beta": 0.3, "epsilon": 0.1, "epsilon_high": 0.3}
    settings |= {"temperature": 0.7, "reward_weights": weights, "max_completion_length": 12}
    settings |= {"per_device_train_batch_size": 4, "gradient_accumulation_steps": 3}
    records = [{"prompt": spelled(random_tokens(rng, rng.randint(1, 12)))} for _ in range(6)]
    config = trl.GRPOConfig(output_dir=source.parent / "grpo", **COMMON, **settings)
    trainer = trl.GRPOTrainer(
        str(source), [low, length], config, Dataset.from_list(records), processing_class=numbers_tokenizer()
    )
    trainer.train()
    reference = pytorch_training.load(source)

    def loss_of(model, batch):
        now, before = (
            torch.cat(answer_log_probabilities(each, batch["prompts"], batch["answers"], 0.7))
            for each in (model, reference)
        )
        advantages = advantages_of(list(zip(*judged(batch["answers"]), strict=True)), weights, 4)
        of_tokens = advantages.repeat_interleave(torch.tensor(list(map(len, batch["answers"]))))
        return grpo_loss(now, batch.setdefault("old", now.detach()), before.detach(), of_tokens, 0.1, 0.3, 0.3)[0]

    compare("GRPO", trainer, copy.deepcopy(reference), [batch for batch in batches for _ in range(3)], loss_of)


def check_kto(source):
    rng, settings = random.Random(0), {"beta": 0.2, "desirable_weight": 1.3, "undesirable_weight": 0.6}
    texts = [[spelled(random_tokens(rng, rng.randint(2, 12))) for _ in range(2)] for _ in range(10)]
    records = [{"prompt": prompt, "completion": answer, "label": rng.random() < 0.7} for prompt, answer in texts]
    config = trl.KTOConfig(output_dir=source.parent / "kto", per_device_train_batch_size=5, **COMMON, **settings)
    trainer = trl.KTOTrainer(
        str(source), args=config, train_dataset=Dataset.from_list(records), processing_class=numbers_tokenizer()
    )
    trainer.train()
    reference = pytorch_training.load(source)

    def loss_of(model, batch):
        def gains(answers):
            now, before = (answer_log_probabilities(each, batch["prompt_ids"], answers) for each in (model, reference))
            return torch.stack([one.sum() - other.sum().detach() for one, other in zip(now, before, strict=True)])

        answers = batch["completion_ids"]
        return kto_loss(gains(answers), gains(answers[-1:] + answers[:-1]), torch.tensor(batch["label"]), **settings)[0]

    batches = [trainer.train_dataset[:5], trainer.train_dataset[5:]] * 3  # TRL has shuffled the records once.
    compare("KTO", trainer, copy.deepcopy(reference), batches, loss_of)


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as folder:
        model = write_model(
            Path(folder) / "source", llama(architectures=["LlamaForCausalLM"], eos_token_id=[END, *range(3, END, 9)])
        )
        check_grpo(model)
        check_kto(model)
