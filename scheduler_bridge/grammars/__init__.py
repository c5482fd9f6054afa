"""Grammars, compiled and followed outside the process that holds the weights.

A short regex can make xgrammar compute for minutes, or crash, and it cannot be interrupted. So it runs in
processes of its own (`helper.py`), each under a budget of CPU time that the kernel enforces:

    scheduler ── helper ─────────── one for each grammar ── one for each reply
                 loads xgrammar     compiles it             computes its masks
                 and the vocabulary

Each is forked from the one on its left, and talks to the scheduler (`client.py`) on a socket of its own. It
ends when that socket closes. Whatever happens to it, only its own requests fail.
"""
