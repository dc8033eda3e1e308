#!/usr/bin/env python3
"""Checks that llama.cpp answers from a GGUF file as transformers does from the export that it was converted from.

Both sides apply the chat template and tokenize by themselves, and both decode greedily. transformers computes in fp32.
The script starts `llama-server` on this machine's loopback address, and ends with status 1 if any answer differs.
"""

import argparse
import json
import socket
import subprocess
import sys
import time
import urllib.request
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

MOST_TOKENS = 48
Chat = list[dict[str, str]]


def question(text: str) -> Chat:
    return [{"role": "user", "content": text}]


# Tokenizers tend to disagree on digits and on letters outside ASCII, and templates on system messages and later turns.
CHATS = [
    question("What is a token?"),
    question("What is a GPU?"),
    question("Can you explain a compiler?"),
    question("Why is the sky blue?"),
    question("What is special about the year 2024 and the number 3.14159?"),
    question("What is a café in Zürich?"),
    [{"role": "system", "content": "You teach children."}, *question("What is a volcano?")],
    [
        *question("What is a batch?"),
        {"role": "assistant", "content": "In short: the samples of one step."},
        *question("And an epoch?"),
    ],
]


def ask(url: str, request: dict[str, Any] | None = None) -> Any:
    body = None if request is None else json.dumps(request).encode()
    without_proxy = urllib.request.build_opener(urllib.request.ProxyHandler({}))
    with without_proxy.open(urllib.request.Request(url, body, {"Content-Type": "application/json"})) as response:
        return json.load(response)


@contextmanager
def llama_server(program: str, gguf: Path, options: list[str]) -> Iterator[str]:
    """Yields the server's URL once it has loaded the model."""
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        port = probe.getsockname()[1]
    url = f"http://127.0.0.1:{port}"
    command = [program, "--model", str(gguf), "--host", "127.0.0.1", "--port", str(port), "--log-disable", *options]
    with subprocess.Popen(command) as server:
        try:
            while True:
                if server.poll() is not None:
                    sys.exit(f"{program} ended with status {server.returncode}; start it by hand to see why")
                try:
                    ask(f"{url}/health")
                    break
                except OSError:  # The server is not listening yet, or is still loading.
                    time.sleep(0.5)
            yield url
        finally:
            server.terminate()


def llama_answer(url: str, chat: Chat) -> tuple[list[int], str]:
    """Returns the prompt's tokens and the answer."""
    prompt = ask(f"{url}/apply-template", {"messages": chat})["prompt"]
    tokens = ask(f"{url}/tokenize", {"content": prompt, "add_special": True})["tokens"]
    reply = ask(f"{url}/v1/chat/completions", {"messages": chat, "temperature": 0, "max_tokens": MOST_TOKENS})
    return tokens, reply["choices"][0]["message"]["content"]


def transformers_answers(export: Path) -> Iterator[tuple[list[int], str]]:
    """Yields the same for each chat."""
    tokenizer = AutoTokenizer.from_pretrained(export)
    model: Any = AutoModelForCausalLM.from_pretrained(export, dtype=torch.float32)
    for chat in CHATS:
        inputs: Any = tokenizer.apply_chat_template(
            chat, add_generation_prompt=True, return_dict=True, return_tensors="pt"
        )
        prompt = inputs["input_ids"][0].tolist()
        output = model.generate(**inputs, do_sample=False, max_new_tokens=MOST_TOKENS)
        yield prompt, str(tokenizer.decode(output[0, len(prompt) :], skip_special_tokens=True))


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("export", type=Path, help="a Hugging Face folder, such as run/model")
    parser.add_argument("gguf", type=Path, nargs="+", help="what llama.cpp's converter made of it")
    parser.add_argument("--server", default="llama-server", help="the path of that program")
    parser.add_argument("--threads", default="4", help="llama.cpp's threads (default: 4)")
    arguments = parser.parse_args()

    expected = list(transformers_answers(arguments.export))
    for chat, (_, answer) in zip(CHATS, expected, strict=True):
        print(f"{chat[-1]['content']}\n  {answer!r}")

    all_agree = True
    for gguf in arguments.gguf:
        with llama_server(arguments.server, gguf, ["--threads", arguments.threads]) as url:
            found = [llama_answer(url, chat) for chat in CHATS]
        pairs = list(zip(expected, found, strict=True))
        same_prompts = sum(theirs[0] == ours[0] for theirs, ours in pairs)
        differences = [(theirs[1], ours[1]) for theirs, ours in pairs if theirs[1] != ours[1]]
        print(f"{gguf}: of {len(CHATS)} chats, {same_prompts} have the same prompt tokens, ", end="")
        print(f"and {len(CHATS) - len(differences)} the same answer")
        for theirs, ours in differences:
            print(f"  transformers {theirs!r}\n  llama.cpp    {ours!r}")
        all_agree = all_agree and found == expected
    return 0 if all_agree else 1


if __name__ == "__main__":
    sys.exit(main())
