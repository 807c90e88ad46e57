"""A chat with what package_chat.py wrote. Type a message on each line, and end with Ctrl-D.

It needs no PyTorch: only lazuli-runtime, 'tokenizers<1', and Jinja for the template.
"""

import argparse
import json
import pathlib
import sys

from jinja2.sandbox import ImmutableSandboxedEnvironment
from tokenizers import Tokenizer
from tokenizers.decoders import DecodeStream

import lazuli_runtime

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("folder", type=pathlib.Path)
parser.add_argument("--max-new-tokens", type=int, default=256)
parser.add_argument("--temperature", type=float, default=0.0)
parser.add_argument("--seed", type=int)
options = vars(parser.parse_args())
folder = options.pop("folder")

model = lazuli_runtime.load(folder / "model.lazuli", map=True)
tokenizer = Tokenizer.from_file(str(folder / "tokenizer.json"))
template = ImmutableSandboxedEnvironment(trim_blocks=True, lstrip_blocks=True).from_string(
    (folder / "chat_template.jinja").read_text(),
    json.loads((folder / "tokenizer_config.json").read_text()),
)


def prompt_for(messages):
    """The oldest turns are forgotten once the context has no room for a reply."""
    text = template.render(messages=messages, add_generation_prompt=True)
    tokens = tokenizer.encode(text, add_special_tokens=False).ids
    if len(messages) > 1 and len(tokens) + options["max_new_tokens"] > model.language.context:
        return prompt_for(messages[2:])
    return tokens


def reply_to(messages):
    stream = DecodeStream(skip_special_tokens=True)

    def show(token):
        print(stream.step(tokenizer, token) or "", end="", flush=True)

    return tokenizer.decode(model.generate(prompt_for(messages), on_token=show, **options))


messages = []
print("> ", end="", flush=True)
for line in filter(None, map(str.strip, sys.stdin)):
    question = {"role": "user", "content": line}
    try:
        messages += [question, {"role": "assistant", "content": reply_to([*messages, question])}]
    except ValueError as error:
        print(error, end="")
    print("\n> ", end="", flush=True)
print()
