"""What `sglang` and `vllm` share: a command line and processes of their own, and streams to relay."""
