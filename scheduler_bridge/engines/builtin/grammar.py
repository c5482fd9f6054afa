"""Constraints, compiled and followed by xgrammar."""

import re

import numpy as np
import xgrammar
from numpy.typing import NDArray
from transformers import PreTrainedTokenizerFast

from scheduler_bridge.model_files import ModelFiles
from scheduler_bridge.protocol import Constraint

CACHE_BYTES = 256 * 2**20
MAX_WHITESPACE = 32  # in one run between JSON tokens; a small model may otherwise never leave it
MAX_REASON_CHARS = 200
_LOG_PREFIX = re.compile(r"\[[\d:]+\] \S+:\d+: ")


class Matcher:
    """One reply's position in its grammar."""

    def __init__(self, grammar: xgrammar.CompiledGrammar, vocab_size: int) -> None:
        self._matcher = xgrammar.GrammarMatcher(grammar)
        self._bitmask = xgrammar.allocate_token_bitmask(1, vocab_size)
        self._vocab_size = vocab_size

    @property
    def ended(self) -> bool:
        return self._matcher.is_terminated()

    def allowed(self) -> NDArray[np.bool_]:
        """[vocabulary] which ids may come next."""
        self._matcher.fill_next_token_bitmask(self._bitmask)
        bits = self._bitmask.numpy().view(np.uint8)
        return np.unpackbits(bits, count=self._vocab_size, bitorder="little").view(np.bool_)

    def accept(self, token: int) -> None:
        if not self._matcher.accept_token(token):
            raise ValueError(f"the constraint does not allow id {token} at this place")


class Grammars:
    """Safe to use from several threads. Compiled grammars are cached, up to `CACHE_BYTES`."""

    def __init__(self, files: ModelFiles) -> None:
        self._vocab_size = files.vocab_size  # may pass the tokenizer's; the extra ids are never allowed
        tokenizer = PreTrainedTokenizerFast(tokenizer_file=str(files.folder / "tokenizer.json"))  # type: ignore[no-untyped-call]
        vocabulary = xgrammar.TokenizerInfo.from_huggingface(
            tokenizer, vocab_size=self._vocab_size, stop_token_ids=sorted(files.eos_ids) or None
        )
        self._compiler = xgrammar.GrammarCompiler(vocabulary, cache_limit_bytes=CACHE_BYTES)

    def compile(self, constraint: Constraint) -> xgrammar.CompiledGrammar:
        try:
            if constraint.kind == "json_schema":
                return self._compiler.compile_json_schema(constraint.spec, max_whitespace_cnt=MAX_WHITESPACE)
            return self._compiler.compile_structural_tag(constraint.spec)
        except (RuntimeError, ValueError) as error:
            reason = " ".join(_LOG_PREFIX.sub("", str(error)[: 4 * MAX_REASON_CHARS]).split())
            raise ValueError(reason[:MAX_REASON_CHARS]) from error

    def matcher(self, constraint: Constraint) -> Matcher:
        return Matcher(self.compile(constraint), self._vocab_size)
