"""What SGLang and vLLM share under `--engine-url`, where they run as HTTP servers of their own."""
