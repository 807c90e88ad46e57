"""`python -m lazuli serve`, driven on loopback by OpenAI's own client."""

import contextlib
import os
import re
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor

import openai
import psutil
import pytest
import tokenizers
import torch
import transformers as hf

import lazuli
from support.compare import run_python
from support.generation import generate, pair

WORDS = [f"w{number}" for number in range(96)]
CONTEXT = 4000


class Server:
    """A toy with a word for each token, and its server."""

    def __init__(self, folder, **settings):
        torch.manual_seed(0)
        self.model, self.name = pair(max_position_embeddings=CONTEXT, **settings)[0], str(folder)
        self.model.save_pretrained(folder)
        words = tokenizers.models.WordLevel({word: i for i, word in enumerate(WORDS)}, "w0")
        plain = tokenizers.Tokenizer(words)
        plain.pre_tokenizer = tokenizers.pre_tokenizers.WhitespaceSplit()
        template = "{% for message in messages %}{{ message.content }} {% endfor %}"
        hf.PreTrainedTokenizerFast(tokenizer_object=plain, chat_template=template).save_pretrained(
            folder
        )
        self._log = folder / "log"

    @contextlib.contextmanager
    def running(self, *options):
        command = [sys.executable, "-m", "lazuli", "serve", self.name, "--port", "0", *options]
        with self._log.open("w") as log:
            self.process = subprocess.Popen(command, stdout=log, stderr=log)
        try:
            while not (found := re.search(r"running on (http://127\.0\.0\.1:\d+)", self.log)):
                assert self.process.poll() is None, self.log
                time.sleep(0.1)
            http = openai.DefaultHttpxClient(trust_env=False)
            options = {"api_key": "none", "max_retries": 0, "timeout": 120, "http_client": http}
            with openai.OpenAI(base_url=f"{found[1]}/v1", **options) as self.client:
                yield self
        finally:
            self.process.terminate()
            self.process.wait()

    @property
    def log(self):
        return self._log.read_text()

    def ask(self, tokens, new=8, **options):
        messages = [{"role": "user", "content": " ".join(WORDS[token] for token in tokens)}]
        return self.client.chat.completions.create(
            model=self.name, messages=messages, max_tokens=new, **options
        )

    def reply(self, tokens, new=8, **options):
        return self.ask(tokens, new, **options).choices[0].message.content.split()

    def eagers(self, tokens, new=8, **options):
        text = generate(self.model, torch.tensor([tokens]), new=new, **options)[0, len(tokens) :]
        return [WORDS[token] for token in text]

    def megabytes(self):
        processes = [own := psutil.Process(self.process.pid), *own.children()]
        return sum(process.memory_info().rss for process in processes) / 2**20


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    with Server(tmp_path_factory.mktemp("toy")).running() as running:
        yield running


def prompt(length):
    return torch.randint(3, 96, (length,)).tolist()


def test_streaming(server):
    tokens = prompt(9)
    chunks = [x.choices[0] for x in server.ask(tokens, 30, stream=True) if x.choices]
    assert "".join(x.delta.content or "" for x in chunks).split() == server.eagers(tokens, 30)
    assert chunks[-1].finish_reason == "length"
    assert "lazuli:" not in server.log


def test_eight_clients_at_once(server):
    texts = [(prompt(3 + 11 * i), 40 - 4 * i) for i in range(8)]
    with ThreadPoolExecutor(8) as clients:
        replies = list(clients.map(lambda text: server.reply(*text), texts))
    assert replies == [server.eagers(*text) for text in texts]


def test_options_that_a_batch_would_ignore(server):
    tokens = prompt(6)
    wanted = server.eagers(tokens, 20, repetition_penalty=1.5)
    assert server.reply(tokens, 20, frequency_penalty=0.5) == wanted != server.eagers(tokens, 20)
    assert server.reply(tokens, 3, logit_bias={"7": 100}) == ["w7"] * 3


def test_a_client_that_hangs_up(server):
    with server.ask(prompt(5), CONTEXT - 10, stream=True) as stream:
        next(iter(stream))
        tokens = prompt(7)
        assert server.reply(tokens) == server.eagers(tokens)
    assert server.reply(tokens, 20) == server.eagers(tokens, 20)
    assert "Traceback" not in server.log


def test_each_bad_request_fails_alone(server):
    def post(**body):
        return server.client.post("/chat/completions", body=body, cast_to=object)

    bad = {
        f"takes at most {CONTEXT}": lambda: server.ask(prompt(CONTEXT + 1)),
        "no tokens": lambda: server.client.completions.create(model=server.name, prompt=""),
        "max_tokens must be": lambda: server.ask([5], -1),
        "temperature must be": lambda: server.ask([5], temperature=-1),
        "it has no 'messages'": post,
        "malformed": lambda: post(messages=[5]),
        "a JSON object": lambda: server.client.post("/completions", body=[], cast_to=object),
        "Unexpected fields": lambda: post(messages=[], colour="blue"),
        "pinned to": lambda: post(messages=[], model="another"),
    }
    tokens = prompt(4)
    with server.ask(tokens, 300, stream=True) as stream:
        for message, request in bad.items():
            with pytest.raises(openai.APIStatusError, match=message) as caught:
                request()
            assert 400 <= caught.value.status_code < 500
        text = "".join(x.choices[0].delta.content or "" for x in stream if x.choices).split()
    assert len(text) == 300
    assert text[:40] == server.eagers(tokens, 40)


def test_a_reply_ends_with_the_context(server):
    assert len(server.reply(prompt(CONTEXT - 3), 50)) == 3


def test_memory_is_level_after_500_requests(server):
    def serve(count):
        with ThreadPoolExecutor(8) as clients:
            replies = clients.map(server.reply, [prompt(64) for _ in range(count)], [2] * count)
            assert {len(reply) for reply in replies} == {2}
        return server.megabytes()

    before = serve(200)
    assert serve(500) < before + 16


@pytest.mark.long
def test_a_quantized_model_that_cannot_be_batched(tmp_path):
    toy = Server(tmp_path, kind="lfm2")
    lazuli.quantize(toy.model)
    with toy.running("--quantize", "int8"):
        tokens = prompt(6)
        assert toy.reply(tokens, 4) == toy.eagers(tokens, 4)
    assert "Lfm2ForCausalLM is served one request at a time" in toy.log


@pytest.mark.long
def test_a_model_that_is_not_there(tmp_path):
    command = [sys.executable, "-m", "lazuli", "serve", str(tmp_path)]
    done = subprocess.run(command, capture_output=True, text=True, check=False)
    assert done.returncode == 1
    assert f"lazuli cannot serve {tmp_path}" in done.stderr.splitlines()[-1]


def test_only_the_children_of_lazuli_run_know_the_device(tmp_path):
    source = "import torch; print(torch._C._get_privateuse1_backend_name())"
    script = tmp_path / "parent.py"
    script.write_text(f"import subprocess, sys; subprocess.run([sys.executable, '-c', {source!r}])")
    command = [sys.executable, "-m", "lazuli", "run", os.fspath(script)]
    assert subprocess.check_output(command, text=True).split() == ["lazuli"]
    assert run_python(source).split() == ["privateuseone"]
