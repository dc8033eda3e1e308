"""One training run on images, by both sides. PyTorch's side gets its inputs from transformers' own processors."""

import json
import random
import re
from dataclasses import dataclass
from hashlib import sha256
from importlib import import_module
from string import ascii_lowercase

import torch
import transformers

import pytorch_training
from experiment import Experiment
from generation import answer
from processor_files import picture, save_processor_files

PROJECTOR = r"model\.(visual\.(deepstack_)?merger|multi_modal_projector|embed_vision|connector)"
TOWER = rf"{PROJECTOR}|model\.(visual|vision_tower|vision_model)\."
PICTURES_IN_SAMPLES = [[2, 0, 1], [1, 2, 0], [0, 0, 0], [0, 1, 2]]  # For each step, in turn.


@dataclass(frozen=True)
class ImageSample:
    inputs: dict  # As the processor gives them.
    answer: slice  # The tokens that are targets.


@dataclass(frozen=True)
class Gemma4Processor:
    """Transformers' own cannot be imported without torchvision."""

    image_processor: object
    tokenizer: object

    def __call__(self, text, images=None, **options):
        inputs = dict(self.image_processor(images, return_tensors="pt")) if images else {}
        counts = iter(inputs.pop("num_soft_tokens_per_image", []))
        start, token, end = (getattr(self.tokenizer, f"{name}_token") for name in ("boi", "image", "eoi"))
        expanded = re.sub(re.escape(token), lambda _: start + token * int(next(counts)) + end, text[0])
        ids = self.tokenizer([expanded], **options)["input_ids"]
        return inputs | {"input_ids": ids, "mm_token_type_ids": (ids == self.tokenizer.image_token_id).long()}


def load_processor(folder):
    """Transformers' own loading needs torchvision, so this puts the parts for text and images together."""
    keys, image_keys = (json.loads((folder / f"{pre}processor_config.json").read_text()) for pre in ("", "pre"))
    name = image_keys["image_processor_type"]
    model = name.removesuffix("ImageProcessor").lower().replace("vl", "_vl")
    module = import_module(f"transformers.models.{model}.image_processing_pil_{model}")
    parts = {"image_processor": getattr(module, f"{name}Pil").from_pretrained(folder)}
    parts["tokenizer"] = transformers.PreTrainedTokenizerFast.from_pretrained(folder)
    if model == "gemma4":
        return Gemma4Processor(**parts)
    published = getattr(transformers, keys.pop("processor_class"))
    lenient = type(published.__name__, (published,), {"check_argument_for_proper_class": lambda *_: None})
    return lenient(**dict.fromkeys(published.get_attributes()) | parts, **keys)


def encode(processor, messages, pictures, **template_options):
    text = processor.tokenizer.apply_chat_template(messages, tokenize=False, **template_options)
    images = {"images": [pictures]} if pictures else {}
    return dict(processor(text=[text], **images, add_special_tokens=False, return_tensors="pt"))


def text_part(rng, letters):
    return {"type": "text", "text": "".join(rng.choices(ascii_lowercase, k=letters))}


def random_question(rng, folder, count):
    """Returns a record with so many pictures of odd sizes, which it saves in the folder, and those pictures."""
    pictures = [picture(rng.randrange(7, 42, 2), rng.randrange(7, 42, 2), rng.random()) for _ in range(count)]
    names = [f"{rng.getrandbits(64):x}.png" for _ in pictures]
    content = [text_part(rng, rng.randint(1, 5))]
    for name, each in zip(names, pictures, strict=True):
        if not (folder / name).exists():
            each.save(folder / name)
        content += [{"type": "image"}, text_part(rng, rng.randint(1, 5))]
    return {"messages": [{"role": "user", "content": content}], "images": names}, pictures


def mean_loss(model, batch):
    """Every sample goes through the model alone, so nothing here knows of packing."""
    logits = [model(**sample.inputs, use_cache=False).logits[0].roll(1, 0)[sample.answer] for sample in batch]
    targets = [sample.inputs["input_ids"][0, sample.answer] for sample in batch]
    loss = torch.nn.functional.cross_entropy(torch.cat(logits).float(), torch.cat(targets))
    # In a step without images, the tower's gradient is zero, and not absent.
    return loss + 0 * sum(weight.sum() for weight in pytorch_training.trained(model))


class ImageExperiment(Experiment):
    """Each step has three samples. They lie in one sequence if the case is packed, and otherwise each in its own."""

    def write_data(self, steps, batch_size, seq_len):
        save_processor_files(self.source)
        self.processor = load_processor(self.source)
        rng = random.Random(5)
        counts = [count for step in range(steps) for count in PICTURES_IN_SAMPLES[step % len(PICTURES_IN_SAMPLES)]]
        # Tests with the same records share their files, so that the command tokenizes them only once.
        shared = self.folder.parent / "pictures"
        shared.mkdir(exist_ok=True)
        questions = [random_question(rng, shared, count) for count in counts]
        prompts = [
            encode(self.processor, record["messages"], pictures, add_generation_prompt=True)["input_ids"].numel()
            for record, pictures in questions
        ]
        # A letter is a token. The answers bring all samples to nearly one length, which decides how they pack.
        self.longest = max(prompts) + 16
        samples = []
        for (record, pictures), prompt in zip(questions, prompts, strict=True):
            reply = text_part(rng, self.longest - prompt - rng.randint(3, 9))
            record["messages"].append({"role": "assistant", "content": [reply]})
            # The line end behind the last turn is no target.
            samples.append(ImageSample(encode(self.processor, record["messages"], pictures), slice(prompt, -1)))

        lines = "".join(json.dumps(record) + "\n" for record, _ in questions).encode()
        path = shared / f"{sha256(lines).hexdigest()[:16]}.jsonl"
        if not path.exists():
            path.write_bytes(lines)
        batches = [samples[first : first + 3] for first in range(0, len(samples), 3)]
        return batches, {"data": path} | self.shape_of_batch(self.case.packed)

    def shape_of_batch(self, packed):
        return {"seq_len": 3 * self.longest, "batch_size": 1} if packed else {"seq_len": self.longest, "batch_size": 3}

    def starting_model(self):
        model = super().starting_model()
        if not self.case.has_adapter:
            for name, weight in model.named_parameters():
                is_trained = "tower" in self.case.unfreeze or not re.match(TOWER, name)
                weight.requires_grad_(
                    is_trained or ("projector" in self.case.unfreeze and bool(re.match(PROJECTOR, name)))
                )
        return model

    def check_generation(self, report):
        """Transformers generates with its own cache here, and so with its own positions behind the images."""
        rng = random.Random(6)
        questions = [random_question(rng, self.folder, count) for count in (2, 0, 1)]
        records = [record for record, _ in questions]
        greedy = {"max_new_tokens": 10, "temperature": 0, "ignore_eos": True}
        lines = answer(self.folder, records, model=self.source, batch_size=2, **greedy)
        worst = 0.0
        for (record, pictures), line in zip(questions, lines, strict=True):
            inputs = encode(self.processor, record["messages"], pictures, add_generation_prompt=True)
            outputs = {"output_logits": True, "return_dict_in_generate": True}
            theirs = self.model.generate(**inputs, max_new_tokens=10, do_sample=False, eos_token_id=None, **outputs)
            likeliest = torch.cat(theirs.logits).log_softmax(-1).max(-1)
            assert line["completion_ids"] == likeliest.indices.tolist()
            worst = max(worst, (likeliest.values - torch.tensor(line["logprobs"])).abs().max().item())
        report(f"generated log-probabilities {worst:.1e}")
        assert worst <= 1e-4

    def theirs(self, precision="fp32"):
        return pytorch_training.train(self.model, self.batches, self.rates, self.rule, precision, loss_of=mean_loss)

    def changes(self, trajectory):
        # SigLIP has no RoPE, so the true gradient of its keys' biases is zero, as that of GPT-2's is.
        return {
            name: change for name, change in super().changes(trajectory).items() if not name.endswith("k_proj.bias")
        }
