"""Tiny checkpoints, and the engine on a thread behind its real channel."""

import uuid
from collections import defaultdict
from contextlib import contextmanager
from queue import SimpleQueue
from threading import Thread

import numpy as np
import pytest
import torch
from tokenizers import Tokenizer, decoders, models, pre_tokenizers
from transformers import AutoConfig, AutoModelForCausalLM

from scheduler_bridge.engines import builtin
from scheduler_bridge.engines.interface import Channel, Flush, Start, Stop
from scheduler_bridge.protocol import ID_DTYPE, Sampling, Submit
from scheduler_bridge.settings import SchedulerSettings

SMOL = "HuggingFaceTB/SmolLM2-135M-Instruct"
BOS, EOS, THINK_END = 0, 1, 2
VOCAB_SIZE = 320  # more than the tokenizer's 259
SMALL = {
    "vocab_size": VOCAB_SIZE,
    "hidden_size": 64,
    "intermediate_size": 96,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "max_position_embeddings": 2048,
    "initializer_range": 0.15,
    "bos_token_id": BOS,
    "eos_token_id": EOS,
    "pad_token_id": BOS,
}

needs_gpu = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a CUDA device")
DEVICE = "cuda" if torch.cuda.is_available() else "cpu"

SPECIAL = ["<s>", "</s>", "</think>"]
SYMBOLS = SPECIAL + sorted(pre_tokenizers.ByteLevel.alphabet())
TOKENIZER = Tokenizer(models.BPE({symbol: at for at, symbol in enumerate(SYMBOLS)}, []))
TOKENIZER.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
TOKENIZER.decoder = decoders.ByteLevel()
TOKENIZER.add_special_tokens(SPECIAL)


def tiny_model(model_type, **fields):
    torch.manual_seed(0)
    config = AutoConfig.for_model(model_type, **SMALL | fields)
    return AutoModelForCausalLM.from_config(config).eval().requires_grad_(False)


def save(model, folder):
    model.save_pretrained(folder)
    TOKENIZER.save(str(folder / "tokenizer.json"))
    return str(folder)


def prompt(length, seed=0):
    return np.random.default_rng(seed).integers(len(SPECIAL), len(SYMBOLS), length).tolist()


def assert_greedy(model, ids, reply):
    """Each id of `reply` is transformers' best after all that came before it."""
    with torch.no_grad():
        logits = model(torch.tensor([ids + reply], device=model.device), use_cache=False).logits[0]
    assert reply and reply == logits[len(ids) - 1 : -1].argmax(1).tolist()


def start(ids, max_tokens=8, **fields):
    """Greedy and deaf to end-of-sequence, unless `fields` of `Sampling` or `Submit` say otherwise."""
    sampling = {name: fields.pop(name) for name in Sampling.__struct_fields__ if name in fields}
    sampling = Sampling(max_tokens, **{"temperature": 0, "ignore_eos": True} | sampling)
    return Start(Submit(id=uuid.uuid4().hex, sampling=sampling, **fields), np.array(ids, ID_DTYPE))


class Reply:
    def __init__(self):
        self.outputs, self.steps = [], []

    ids = property(lambda self: [each for output in self.outputs for each in output.ids])
    logprobs = property(lambda self: [each for output in self.outputs for each in output.logprobs])
    finish = property(lambda self: self.outputs[-1].finish if self.outputs else None)
    error = property(lambda self: self.outputs[-1].error)
    cached_tokens = property(lambda self: self.outputs[0].cached_tokens)


class Client:
    """Commands that are `put` together reach the engine between the same two steps."""

    def __init__(self, engine):
        self.engine, self._inbox = engine, SimpleQueue()
        self.channel = BatchingChannel(self._inbox.put)
        self._replies, self._steps = defaultdict(Reply), 0

    def put(self, *commands):
        self.channel.put(commands)

    def wait(self, command, tokens=None):
        """Its reply, once it has finished or has that many tokens."""
        reply = self._replies[command.request.id]
        while not reply.finish and (tokens is None or len(reply.ids) < tokens):
            self._steps += 1
            for output in self._inbox.get(timeout=120):
                assert not self._replies[output.id].finish
                self._replies[output.id].outputs.append(output)
                self._replies[output.id].steps.append(self._steps)
        return reply

    def run(self, *commands):
        self.put(*commands)
        return [self.wait(command) for command in commands]

    def generate(self, ids, max_tokens=8, **fields):
        return self.run(start(ids, max_tokens, **fields))[0]

    def flush(self):
        self.put(flush := Flush())
        return flush.done.result(timeout=120)


class BatchingChannel(Channel):
    def receive(self, timeout_s=0):
        return [command for batch in super().receive(timeout_s) for command in batch]


def load(model, **settings):
    return builtin.load(
        SchedulerSettings(model=model, **{"dtype": "float32", "cache_tokens": 4096} | settings)
    )


@contextmanager
def running(model, **settings):
    client = Client(load(model, **settings))
    thread = Thread(target=client.engine.run, args=(client.channel,), daemon=True)
    thread.start()
    try:
        yield client
    finally:
        client.put(Stop())
        thread.join(60)
    assert not thread.is_alive()
