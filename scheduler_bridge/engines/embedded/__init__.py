"""What `sglang` and `vllm` share: both embed an engine that has processes and a command line of its own."""
